"""SmolLM2-135M-Instruct through two real processes, with real clients, against transformers."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import openai
import pytest
import torch

from tests.support import ROOT, SMOL
from tests.support.processes import serve, wait_until
from tests.support.stepping import oracle_logits, oracle_model
from tokenwire.client import Client

pytestmark = pytest.mark.slow

PARIS = 7042
CAPITAL = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "coastal": {"type": "boolean"}},
    "required": ["city", "coastal"],
    "additionalProperties": False,
}
VLLM_COMMAND = (
    "--host 127.0.0.1 --api-key KEY --max-model-len 2048 --tensor-parallel-size 1 --gpu-memory-utilization 0.9 "
    f"--served-model-name m --seed 42 --disable-log-requests --enable-prefix-caching --model {SMOL} "
    "--num-scheduler-steps 8"
)
EVERY_MODE = "--num-speculative-tokens 4 --max-num-batched-tokens 24 --num-gpu-blocks-override 12 --threads 2"


@pytest.fixture(scope="module")
def servers():
    first, *rest = VLLM_COMMAND.split()
    exact = serve(SMOL, "--dtype", "float32", "--threads", 1, "--device", "cpu")
    migrated = serve(first, *rest, "--threads", 1, "--logits-processors", "examples.sentence_limit:SentenceLimit")
    busy = serve(SMOL, "--num-scheduler-steps", 4, *EVERY_MODE.split())
    with exact, migrated, busy:
        yield exact, migrated, busy


@pytest.fixture(scope="module")
def exact(servers):
    with Client(servers[0].address) as client:
        yield client


@pytest.fixture(scope="module")
def ai(servers):
    with openai.OpenAI(base_url=f"{servers[1].url}/v1", api_key="KEY", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def model(smol_folder):
    return oracle_model(smol_folder)


def complete(server, **body):
    body = {"prompt": CAPITAL, "return_token_ids": True} | body
    reply = httpx.post(f"{server.url}/v1/completions", json=body, headers={"authorization": "Bearer KEY"}, timeout=240)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def test_the_c_kernels_are_in_use_and_the_log_says_what_was_chosen(servers):
    server = servers[1]
    assert server.metric("backend_info", kernels="cpu") == 1 and server.metric("kernel_fallbacks_total") == 0
    for fact in (
        "bfloat16 on cpu with the cpu kernels",
        "The cache holds",
        "tokenizer_config.json",
        "EOS token ids: [2]",
    ):
        assert fact in server.logs()
    assert "KEY" not in server.logs()


@pytest.mark.parametrize("prompt", [CAPITAL, QUESTION, "def fibonacci(n):\n" + "# 你好 🌶 note\n" * 45], ids=range(3))
def test_logprobs_and_greedy_tokens_agree_with_transformers(exact, model, prompt):
    reply = exact.generate(prompt, temperature=0, max_tokens=24, logprobs=5, prompt_logprobs=5, return_token_ids=True)
    prompt_ids, tokens = list(reply.prompt_token_ids), list(reply.choices[0].token_ids)
    generated = model.generate(torch.tensor([prompt_ids]), max_new_tokens=24, do_sample=False, pad_token_id=0)
    assert tokens == generated[0, len(prompt_ids) :].tolist()
    expected = oracle_logits(model, prompt_ids + tokens[:-1]).log_softmax(-1)
    for row, entry in zip(expected, [*reply.prompt_logprobs[1:], *reply.choices[0].logprobs], strict=True):
        scores = [entry.token, *entry.top]
        assert [each.logprob for each in scores] == pytest.approx(row[[e.token_id for e in scores]].tolist(), abs=2e-3)
        assert [each.logprob for each in entry.top] == pytest.approx(row.topk(5).values.tolist(), abs=2e-3)


def test_the_default_dtype_stays_close_to_fp32(servers, exact):
    [ours] = complete(servers[1], temperature=0, max_tokens=5, logprobs=0)
    [fp32] = exact.generate(CAPITAL, temperature=0, max_tokens=5, logprobs=0, return_token_ids=True).choices
    assert ours["token_ids"] == fp32.token_ids
    assert ours["logprobs"]["token_logprobs"] == pytest.approx([each.token.logprob for each in fp32.logprobs], abs=0.1)


def test_the_openai_client_and_the_chat_command_stream_the_answer(ai, servers):
    chunks = list(ai.chat.completions.create(model="m", messages=QUESTION, temperature=0, stream=True))
    answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert answer == "The capital of France is Paris." and len(chunks) > 2
    command = ["chat", "--server", servers[1].address, "--api-key", "KEY", "--temperature", "0", QUESTION[0]["content"]]
    assert subprocess.check_output([sys.executable, "-m", "tokenwire", *command], text=True).strip() == answer


def test_grpcurl_streams_by_reflection(servers):
    grpcurl = shutil.which("grpcurl") or shutil.which("grpcurl", path=ROOT / ".tools/grpcurl/bin")
    if not grpcurl:
        pytest.skip("grpcurl is not installed")
    body = json.dumps({"chat": {"messages": QUESTION}, "sampling": {"temperature": 0}})
    method = "tokenwire.v1.InferenceService/GenerateStream"
    printed = subprocess.check_output([grpcurl, "-plaintext", "-d", body, servers[0].address, method], text=True)
    messages = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    text = "".join(choice.get("text", "") for message in messages for choice in message.get("choices", []))
    assert text == "The capital of France is Paris."


def test_a_vllm_command_line_answers_with_a_schema_and_a_logit_bias(ai):
    reply = ai.chat.completions.create(
        model="m",
        messages=QUESTION,
        response_format={"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}},
        logit_bias={"2140": 100},  # "true"
        temperature=0,
    )
    answer = json.loads(reply.choices[0].message.content)
    jsonschema.validate(answer, SCHEMA)
    assert answer["coastal"] is True


def test_the_documented_logits_processor(ai):
    def story(**body):
        messages = [{"role": "user", "content": "Tell a story."}]
        return ai.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=80, extra_body=body)

    [choice] = story(logits_processors={"SentenceLimit": {"period_id": 30, "eos_id": 2}}).choices
    assert choice.finish_reason == "stop" and choice.message.content.index(".") == len(choice.message.content) - 1
    with pytest.raises(openai.BadRequestError, match="sentences must be at least 1"):
        story(logits_processors={"SentenceLimit": {"period_id": 30, "eos_id": 2, "sentences": 0}})


def test_all_modes_at_once_change_no_token_or_logprob(servers):
    _, plain, busy = servers
    copying = "Repeat: one two three four five six seven. " * 5 + "Repeat: one"
    asks = [
        {"prompt": copying, "temperature": 0},
        {"prompt": copying, "temperature": 0, "frequency_penalty": 2},
        {"prompt": copying, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "n": 2},
        {"prompt": copying, "temperature": 0, "bad_words": ["four"], "stop": ["seven. Rep"], "min_tokens": 12},
        {"prompt": copying, "guided_json": SCHEMA, "logit_bias": {PARIS: 3}},
        {"guided_regex": r"( Paris){9}\.", "echo": True},
    ]
    asks = [{"seed": 3, "max_tokens": 24, "logprobs": 2} | ask for ask in asks]
    with ThreadPoolExecutor(len(asks)) as pool:
        together = list(pool.map(lambda ask: complete(busy, **ask), asks))
    assert together == [complete(plain, **ask) for ask in asks]
    for counter in ("spec_decode_num_accepted_tokens", "prefix_cache_hits", "partial_prefills"):
        assert busy.metric(f"{counter}_total") > 0, counter


def test_thirty_json_requests_under_speculation_are_all_valid(servers):
    busy = servers[2]
    body = {"prompt": 'JSON: {"city": "Nice", "coastal": true}\nJSON: ', "guided_json": SCHEMA, "max_tokens": 80}
    with ThreadPoolExecutor(30) as pool:
        replies = list(pool.map(lambda seed: complete(busy, seed=seed, **body), range(30)))
    for [choice] in replies:
        jsonschema.validate(json.loads(choice["text"]), SCHEMA)
    assert busy.metric("num_preemptions_total") > 0
    wait_until(lambda: busy.metric("kv_cache_usage_perc") == 0)


def test_seeds_give_independent_draws_that_repeat(exact):
    settings = {"temperature": 1, "max_tokens": 10, "ignore_eos": True}
    choices = exact.generate(CAPITAL, n=4, seed=1, **settings).choices
    assert len({choice.text for choice in choices}) == 4
    assert exact.generate(CAPITAL, seed=choices[3].seed, **settings).choices[0].text == choices[3].text
    assert len({exact.generate(CAPITAL, **settings).choices[0].seed for _ in range(3)}) == 3


def test_min_tokens_and_a_finished_grammar(ai):
    boolean = {"type": "json_schema", "json_schema": {"name": "b", "schema": {"type": "boolean"}}}
    body = {"min_tokens": 64}
    [choice] = ai.chat.completions.create(
        model="m", messages=QUESTION, response_format=boolean, extra_body=body
    ).choices
    assert choice.message.content in ("true", "false") and choice.finish_reason == "stop"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("logit_bias", {"100257": -100}),
        ("logit_bias", {"49152": 1}),
        ("logit_bias", {"-1": 1}),
        ("logprobs", 1_000_000),
        ("stop_token_ids", [None]),
        ("repetition_penalty", 1e-40),
        ("prompt", "word " * 3000),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named_and_the_next_request_works(servers, field, value):
    body = {"prompt": CAPITAL, "stream": True, field: value}
    refusal = httpx.post(f"{servers[1].url}/v1/completions", json=body, headers={"authorization": "Bearer KEY"})
    assert refusal.status_code == 400 and field in refusal.json()["error"]["message"]
    assert complete(servers[1], max_tokens=2, logit_bias={PARIS: 100})[0]["text"] == " Paris Paris"


def test_every_eos_of_the_config_files_stops(smol_folder, tmp_path):
    for file in smol_folder.iterdir():
        if file.name != "generation_config.json":
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, PARIS]}))
    with serve(tmp_path, "--threads", 1) as server:
        [choice] = complete(server, temperature=0, max_tokens=8, logit_bias={PARIS: 100})
    assert (choice["token_ids"], choice["finish_reason"]) == ([PARIS], "stop")


@pytest.mark.parametrize(
    ("config", "message"), [(None, "there is no folder"), ({"model_type": "mamba", "architectures": ["Mamba"]}, "amba")]
)
def test_a_model_that_cannot_be_served_is_one_message(tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    server = serve(tmp_path if config else tmp_path / "absent")
    assert server.wait() == 2
    errors = [line for line in server.logs().splitlines() if "error" in line.lower()]
    assert len(errors) == 1 and message in errors[0] and "Traceback" not in server.logs()
