"""Adapters, beam search and embeddings through a real frontend and backend, against peft and transformers."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from tests.support.processes import serve
from tests.support.stepping import assert_greedy, oracle_model, some_tokens
from tests.support.tiny import sentence_transformers_files, tiny_adapter, tiny_checkpoint, tiny_model, tiny_tokenizer
from tokenwire.client import Client, ErrorCode, RequestError

TEXTS = ["a", "the cat sat on the mat", "a longer text, which takes more than one step to read. " * 3]
SMALL_STEPS = ["--threads", 1, "--max-num-batched-tokens", 48]
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """A chat model with two adapters, and an embedding model that has no head and pools by the mean."""
    root = tmp_path_factory.mktemp("served")
    base = tiny_checkpoint(root / "base")
    loras = {
        "sql": tiny_adapter(root / "sql", base, seed=1),
        "poet": tiny_adapter(root / "poet", base, seed=2, r=9, target_modules=["k_proj", "v_proj"]),
    }
    (loras["poet"] / "chat_template.jinja").write_text(
        "{% for each in messages %}Verse: {{ each.content }}{% endfor %}"
    )
    headless = root / "headless"
    tiny_model("qwen3").base_model.save_pretrained(headless)
    tiny_tokenizer(headless)
    sentence_transformers_files(headless, {"pooling_mode_mean_tokens": True})

    entries = [f"{name}={path}" for name, path in loras.items()]
    switches = ["--enable-per-request-metrics", "--enable-prompt-token-ids"]
    chat = serve(base, *SMALL_STEPS, *switches, "--served-model-name", "base", "--lora-modules", *entries)
    embedder = serve(headless, *SMALL_STEPS, "--served-model-name", "embedder")
    try:
        with chat, embedder:
            oracles = {name: oracle_model(base, path) for name, path in {"base": None, **loras}.items()}
            yield SimpleNamespace(chat=chat, embedder=embedder, oracles=oracles, loras=loras)
    finally:
        embedder.stop()


@pytest.fixture
def client(servers):
    with Client(servers.chat.address) as client:
        yield client


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def final_states(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[-1][0]


def vectors(reply):
    return torch.tensor([list(embedding.values) for embedding in reply.embeddings])


def test_adapters_are_chosen_by_model_and_run_side_by_side(servers, client):
    prompt, names = some_tokens(40, seed=1), [*servers.oracles] * 3
    with ThreadPoolExecutor(len(names)) as pool:
        replies = list(pool.map(lambda name: client.generate(prompt, model=name, max_tokens=200, **GREEDY), names))
    for name, reply in zip(names, replies, strict=True):
        assert reply.model == name
        assert_greedy(servers.oracles[name], prompt, reply.choices[0].token_ids)
    assert len({tuple(reply.choices[0].token_ids) for reply in replies}) == 3


def test_an_adapter_with_a_chat_template_of_its_own_uses_it(client):
    prompts = {name: client.render([{"role": "user", "content": "Hi"}], model=name).prompt for name in ("sql", "poet")}
    assert prompts["poet"] == "Verse: Hi" and prompts["sql"].startswith("<|im_start|>user")


def test_choices_that_share_one_submit_equal_separate_requests(client):
    settings = {"max_tokens": 9, "logit_bias": {50: 3}, "repetition_penalty": 1.2, "return_token_ids": True}
    together = client.generate(some_tokens(40), n=3, seed=1, prompt_logprobs=1, **settings)
    assert len(together.prompt_logprobs) == 40
    for choice in together.choices:
        assert client.generate(some_tokens(40), seed=choice.seed, **settings).choices[0].token_ids == choice.token_ids


def test_adapters_never_share_cached_prefixes(servers, client):
    prompt = some_tokens(70, seed=2)
    for cached in (0, 64):
        for name, oracle in servers.oracles.items():
            reply = client.generate(prompt, model=name, max_tokens=8, **GREEDY)
            assert reply.usage.cached_tokens == cached
            assert_greedy(oracle, prompt, reply.choices[0].token_ids)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
def test_openai_clients_list_and_choose_adapters(servers):
    api, prompt = openai_client(servers.chat), some_tokens(9)
    assert {model.id for model in api.models.list()} == {"base", "sql", "poet"}
    reply = api.completions.create(model="poet", prompt=prompt, temperature=0, extra_body={"return_token_ids": True})
    assert_greedy(servers.oracles["poet"], prompt, reply.choices[0].token_ids)
    with pytest.raises(openai.NotFoundError, match="novelist"):
        api.completions.create(model="novelist", prompt="a")


@pytest.mark.parametrize("name", ["base", "sql"])
def test_a_chat_model_embeds_by_its_last_token(servers, client, name):
    ids = [client.tokenize(text) for text in TEXTS]
    expected = normalize(torch.stack([final_states(servers.oracles[name], each)[-1] for each in ids]))
    first = vectors(client.embed(TEXTS, model=name))
    assert_close(first, expected, atol=1e-5, rtol=0)
    assert torch.equal(vectors(client.embed(ids, model=name)), first), "as ids, and from the prefix cache"

    reply = openai_client(servers.chat).embeddings.create(model=name, input=TEXTS, dimensions=16)
    assert_close(torch.tensor([row.embedding for row in reply.data]), normalize(expected[:, :16]), atol=1e-5, rtol=0)
    assert reply.usage.prompt_tokens == sum(map(len, ids))


def test_an_embedding_model_pools_by_the_mean_over_every_chunk(servers):
    with Client(servers.embedder.address) as client:
        ids = [client.tokenize(text) for text in TEXTS]
        expected = torch.stack([final_states(tiny_model("qwen3"), each).mean(0) for each in ids])
        together = vectors(client.embed(TEXTS))
        assert_close(together, expected, atol=1e-4, rtol=0)
        assert torch.equal(vectors(client.embed(TEXTS[2])), together[2:]), "whatever the chunks and the cache"
    reply = openai_client(servers.embedder).embeddings.create(model="embedder", input=TEXTS)
    assert torch.equal(torch.tensor([row.embedding for row in reply.data]), together)


def test_a_model_without_a_head_refuses_to_generate(servers):
    with Client(servers.embedder.address) as client, pytest.raises(RequestError, match="embed") as raised:
        client.generate("a")
    assert raised.value.code == ErrorCode.INVALID


def test_an_adapters_root_is_its_path(servers):
    roots = {card.id: card.root for card in openai_client(servers.chat).models.list()}
    assert roots == {"base": "base", **{name: str(path) for name, path in servers.loras.items()}}


@pytest.mark.parametrize("length_penalty", [0.0, 1.0])
def test_beam_search_finds_the_beams_of_transformers(servers, client, length_penalty):
    prompt, settings = some_tokens(20), {"n": 3, "max_tokens": 6, "use_beam_search": True, **GREEDY}
    stop = client.generate(prompt, **settings).choices[0].token_ids[2]  # so that some beams end early
    reply = client.generate(prompt, stop_token_ids=[stop], length_penalty=length_penalty, logprobs=1, **settings)
    search = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 6, "length_penalty": length_penalty}
    rows = servers.oracles["base"].generate(torch.tensor([prompt]), eos_token_id=stop, do_sample=False, **search)
    beams = [row[: row.index(stop) + 1] if stop in row else row for row in rows[:, len(prompt) :].tolist()]
    assert [choice.token_ids for choice in reply.choices] == beams
    assert [[entry.token.token_id for entry in choice.logprobs] for choice in reply.choices] == beams
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (20, sum(map(len, beams)))


def test_a_reply_with_one_choice_has_its_timings(servers):
    create = openai_client(servers.chat).completions.create
    request = {"model": "base", "prompt": "a", "max_tokens": 5, "extra_body": GREEDY}
    *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
    for metrics in (create(**request).metrics, last.metrics):
        assert metrics["queue_time_ms"] > 0
        assert metrics["generation_time_ms"] == pytest.approx(4 * metrics["mean_itl_ms"])
        milliseconds = metrics["time_to_first_token_ms"] + metrics["generation_time_ms"]
        assert metrics["tokens_per_second"] == pytest.approx(5000 / milliseconds)
    assert not any("metrics" in each.model_extra for each in (*chunks, create(**request, n=2)))


def test_a_chat_may_bring_its_prompt_as_token_ids(servers, client):
    prompt = some_tokens(12)
    reply = openai_client(servers.chat).chat.completions.create(
        model="poet",
        messages=[{"role": "user", "content": "Hi"}],
        max_tokens=4,
        extra_body={"kv_transfer_params": {"prompt_token_ids": prompt}, **GREEDY},
    )
    assert reply.prompt_token_ids == prompt
    assert (
        reply.choices[0].token_ids == client.generate(prompt, model="poet", max_tokens=4, **GREEDY).choices[0].token_ids
    )
