"""Adapters and weights that change under real servers, against transformers and peft."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.processes import backend, free_port, frontend, serve, wait_until
from tests.support.stepping import assert_greedy, oracle_model, some_tokens
from tests.support.tiny import tiny_adapter, tiny_checkpoint
from tokenwire.client import AdminClient, Client, ErrorCode, RequestError

PROMPT = some_tokens(40)
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
FLAGS = ("--threads", 1, "--enable-admin-api", "--max-loras", 2, "--logits-processors", "tests.support.holding:Hold")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("live")
    old, new = (tiny_checkpoint(root / name, "qwen2", seed) for seed, name in enumerate(["old", "new"]))
    adapters = [
        tiny_adapter(root / "all", old, 1),
        tiny_adapter(root / "narrow", old, 2, r=16, target_modules=["q_proj", "down_proj"]),
        tiny_adapter(root / "tables", old, 3, bias="all", modules_to_save=["embed_tokens", "lm_head"]),
        tiny_adapter(root / "other-tables", old, 4, target_modules=["embed_tokens", "v_proj"]),
    ]
    return old, new, adapters


@pytest.fixture(scope="module")
def server(files):
    with serve(files[0], *FLAGS, "--api-key", "user", "--admin-api-key", "root") as server:
        yield server


@pytest.fixture
def clients(server, files):
    with Client(server.address, api_key="user") as client, AdminClient(server.address, api_key="root") as admin:
        yield client, admin
        for name in client.model_info().adapters:
            admin.unload_adapter(name)
        admin.update_weights(files[0])


def post(server, path, key="root", **body):
    return httpx.post(
        server.url + path, json=body, headers={"authorization": f"Bearer {key}"}, timeout=120, trust_env=False
    )


def tokens(client, **settings):
    return list(client.generate(PROMPT, **GREEDY | settings).choices[0].token_ids)


def failure(call, *arguments, **settings):
    with pytest.raises(RequestError) as caught:
        call(*arguments, **settings)
    return caught.value


def held(threads, client, path, **settings):
    """A reply that stops the engine at its fourth token, until the file `path`.go exists."""
    hold = {"Hold": {"position": 3, "path": str(path)}}
    reply = threads.submit(client.generate, PROMPT, **GREEDY | settings, logits_processors=hold)
    wait_until(path.is_symlink)
    return reply


def test_more_adapters_than_slots_share_a_server(clients, files):
    (client, admin), (base, _, adapters) = clients, files
    for path in adapters:
        admin.load_adapter(path.name, path)
    names = [path.name for path in adapters]
    assert list(client.model_info().adapters) == names
    alone = {name: tokens(client, model=name) for name in ["", *names]}
    for path in adapters:
        assert_greedy(oracle_model(base, path), PROMPT, alone[path.name])
    assert len({tuple(each) for each in alone.values()}) == 5
    admin.reset_prefix_cache()
    with ThreadPoolExecutor(20) as threads:
        assert list(threads.map(lambda name: tokens(client, model=name), [*alone] * 4)) == [*alone.values()] * 4


def test_a_reused_name_serves_neither_the_old_adapter_nor_its_cache(clients, files, tmp_path):
    (client, admin), (base, _, adapters) = clients, files
    for source in adapters[:2]:
        admin.load_adapter("mine", shutil.copytree(source, tmp_path / "mine"), replace=True)
        shutil.rmtree(tmp_path / "mine")  # it is in memory by now
        reply = client.generate(PROMPT, model="mine", cache_salt="reused", **GREEDY)
        assert reply.usage.cached_tokens == 0
        assert_greedy(oracle_model(base, source), PROMPT, reply.choices[0].token_ids)


def test_a_request_in_flight_finishes_on_the_adapter_that_it_began_with(clients, files, tmp_path):
    (client, admin), (base, _, adapters) = clients, files
    admin.load_adapter("mine", adapters[0])
    with ThreadPoolExecutor(1) as threads:
        reply = held(threads, client, tmp_path / "hold", model="mine")
        admin.unload_adapter("mine")
        assert failure(tokens, client, model="mine").code == ErrorCode.NOT_FOUND
        admin.load_adapter("mine", adapters[1])
        (tmp_path / "hold.go").touch()
        assert_greedy(oracle_model(base, adapters[0]), PROMPT, reply.result().choices[0].token_ids)


def test_an_adapter_brings_its_chat_template(clients, files, tmp_path):
    client, admin = clients
    folder = shutil.copytree(files[2][0], tmp_path / "chatty")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    admin.load_adapter("chatty", folder)
    assert client.render([{"role": "user", "content": "Hi"}], model="chatty").prompt == "[Hi]"


def test_the_routes_answer_as_vllms_do(server, clients, files, tmp_path):
    load = {"lora_name": "mine", "lora_path": str(files[2][0])}
    assert post(server, "/v1/load_lora_adapter", **load).json()["success"]
    listed = httpx.get(f"{server.url}/v1/models", headers={"authorization": "Bearer user"}, trust_env=False).json()
    assert listed["data"][-1]["root"] == load["lora_path"]
    wide = tiny_adapter(tmp_path / "wide", files[0], r=17)
    for body, status, words in [
        (load, 400, "already been loaded"),
        ({"lora_name": "x"}, 400, "lora_path"),
        ({"lora_name": "", "lora_path": "x"}, 400, "lora_name"),
        ({"lora_name": str(files[0]), "lora_path": "x"}, 400, "the model's own name"),
        ({"lora_name": "x", "lora_path": str(tmp_path)}, 400, "adapter_config.json"),
        ({"lora_name": "x", "lora_path": str(wide)}, 400, "--max-lora-rank"),
    ]:
        response = post(server, "/v1/load_lora_adapter", **body)
        assert (response.status_code, words in response.text) == (status, True), response.text
    assert [post(server, "/v1/unload_lora_adapter", lora_name="mine").status_code for _ in range(2)] == [200, 404]


def test_the_admin_key_and_the_api_key_do_not_stand_for_each_other(server):
    assert [post(server, "/reset_prefix_cache", key).status_code for key in ("user", "root")] == [401, 200]
    assert post(server, "/v1/completions", "root", prompt="Hi").status_code == 401
    with AdminClient(server.address, api_key="user") as admin:
        assert failure(admin.reset_prefix_cache).code == ErrorCode.UNAUTHENTICATED


def test_new_weights_wait_for_replies_in_flight_and_reuse_no_cache(server, clients, files, tmp_path):
    (client, admin), (old, new, adapters) = clients, files
    admin.load_adapter("tuned", adapters[0])
    tokens(client, model="tuned")
    before = client.model_info().digest
    with ThreadPoolExecutor(8) as threads:
        first = threads.submit(client.generate, PROMPT, **GREEDY | {"max_tokens": 80, "n": 8})
        update = threads.submit(post, server, "/update_weights_from_disk", model_path=str(new))
        during = []
        while not update.done():
            during += threads.map(lambda n: client.generate(PROMPT, **GREEDY, use_beam_search=n > 1, n=n), (1, 1, 2))
    after = update.result().json()["digest"]
    assert before != after == client.model_info().digest
    oracles = {before: oracle_model(old), after: oracle_model(new)}
    for reply in (first.result(), *(each for each in during if len(each.choices) == 1)):
        for choice in reply.choices:
            assert_greedy(oracles[reply.digest], PROMPT, choice.token_ids)
    reply = client.generate(PROMPT, model="tuned", **GREEDY)
    assert (reply.digest, reply.usage.cached_tokens) == (after, 0)
    assert_greedy(oracle_model(new, adapters[0]), PROMPT, reply.choices[0].token_ids)
    over_http = post(server, "/v1/completions", "user", prompt="Hi")
    assert (over_http.headers["x-tokenwire-digest"], over_http.json()["system_fingerprint"]) == (after, after[:16])
    assert admin.update_weights(old).digest == before


def edit_tensors(change):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return damage


def edit_config(**settings):
    def damage(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))

    return damage


LAST = "model.layers.1.mlp.down_proj.weight"
DAMAGES = {
    "NaN": edit_tensors(lambda tensors: tensors[LAST][3, 5].fill_(torch.nan)),
    "lack layers.1.mlp.down_proj": edit_tensors(lambda tensors: tensors.pop(LAST)),
    "has the shape": edit_tensors(lambda tensors: tensors.update({LAST: torch.zeros(2, 2)})),
    "rms_norm_eps": edit_config(rms_norm_eps=0.01),
    "rope_parameters": edit_config(rope_parameters={"rope_type": "default", "rope_theta": 77.0}),
    "cut short": lambda folder: (folder / "model.safetensors").write_bytes(
        (folder / "model.safetensors").read_bytes()[:-9]
    ),
}


@pytest.mark.parametrize("words", DAMAGES)
def test_a_bad_checkpoint_is_refused_and_the_old_weights_keep_serving(clients, files, tmp_path, words):
    client, admin = clients
    before = client.generate(PROMPT, cache_salt="before", logprobs=1, **GREEDY)
    folder = shutil.copytree(files[1], tmp_path / "bad")
    DAMAGES[words](folder)
    with pytest.raises(RequestError, match=words):
        admin.update_weights(folder)
    after = client.generate(PROMPT, cache_salt=words, logprobs=1, **GREEDY)
    assert (after.digest, after.choices) == (before.digest, before.choices)


@pytest.mark.slow
def test_a_fleet_changes_together_and_a_late_backend_serves_only_what_it_has(files):
    (old, new, adapters), port = files, free_port()
    with (
        backend(old, *FLAGS) as whole,
        backend(old, *FLAGS, "--tensor-parallel-size", 2) as split,
        frontend(whole, split, "--backend", f"127.0.0.1:{port}", "--enable-admin-api") as front,
        frontend(split) as only_split,
        Client(front.address) as client,
        AdminClient(front.address) as admin,
    ):
        wait_until(lambda: front.metric("ready_backends") == 2)
        assert admin.load_adapter("tuned", adapters[2]).backends == 2
        updated = admin.update_weights(new)
        assert updated.backends == 2
        with Client(only_split.address) as direct, AdminClient(only_split.address) as closed:
            assert_greedy(oracle_model(new), PROMPT, tokens(direct))
            assert_greedy(oracle_model(new, adapters[2]), PROMPT, tokens(direct, model="tuned"))
            assert "--enable-admin-api" in failure(closed.reset_prefix_cache).message
        assert post(only_split, "/reset_prefix_cache").status_code == 404
        from_a_page = httpx.post(f"{front.url}/reset_prefix_cache", headers={"origin": "null"}, trust_env=False)
        assert from_a_page.status_code == 401

        with backend(new, *FLAGS, "--grpc-port", port) as late:
            wait_until(lambda: front.metric("ready_backends") == 3)
            assert (client.model_info().digest, client.model_info().adapters) == (updated.digest, ["tuned"])
            for index in range(6):
                client.generate(some_tokens(40, index), model="tuned", **GREEDY)
            # They all went to the one backend that had the adapter in a slot.
            assert [each.metric("prompt_tokens_total") for each in (whole, late)] == [0, 0]
            assert admin.load_adapter("tuned", adapters[2]).backends == 3
