"""Seeded mutations of good requests: any answer is a result or a named refusal, never a 500."""

import copy
import json
import random

import pytest

from tests.support.processes import wait_until

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": "b"}'}}
CONVERSATION = {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "reasoning_content": "r", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "ok"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "chat_template_kwargs": {"reasoning_effort": "low"},
}
SAMPLING = {
    "max_tokens": 3,
    "min_tokens": 1,
    "n": 2,
    "seed": 1,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "stop": ["z"],
    "stop_token_ids": [1],
    "bad_words": ["q"],
    "logit_bias": {"5": 1},
    "priority": 1,
    "logits_processors": {"Force": {"a": 1}},
    "cache_salt": "s",
    "stream": False,
}
EXTRAS = {"model": "pirate", "prompt_logprobs": 1, "return_token_ids": True, "stream_options": {"include_usage": True}}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}}
INFER = {
    "id": "1",
    "inputs": [
        {"name": "text_input", "datatype": "BYTES", "shape": [2, 1], "data": [["a"], ["b"]], "parameters": {}},
        {"name": "sampling_parameters", "datatype": "BYTES", "shape": [1], "data": ['{"top_k": 5}']},
        {"name": "exclude_input_in_output", "datatype": "BOOL", "shape": [1], "data": [True]},
    ],
    "outputs": [{"name": "text_output", "parameters": {"binary_data": True}}],
    "parameters": {"max_tokens": 2, "binary_data_output": False},
}
GOOD = [
    ("/v1/chat/completions", CONVERSATION | SAMPLING | EXTRAS | {"logprobs": True, "top_logprobs": 1}),
    ("/v1/chat/completions", {"messages": CONVERSATION["messages"][:2], "max_tokens": 2, "stream": True} | FORMAT),
    ("/v1/completions", SAMPLING | EXTRAS | {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 1, "stream": True}),
    ("/v1/render", SAMPLING | {"prompt": "a", "structured_outputs": {"choice": ["a", "b"]}}),
    ("/v1/render", CONVERSATION),
    ("/v1/embeddings", {"input": ["a", "b"], "dimensions": 2, "encoding_format": "base64"}),
    ("/tokenize", {"prompt": "a", "add_special_tokens": False}),
    ("/detokenize", {"tokens": [1, 200, 257], "skip_special_tokens": True}),
    ("/v2/models/org/fake/infer", INFER),
    ("/v2/models/pirate/generate_stream", {"text_input": "a", "id": "1", "parameters": SAMPLING}),
]
ODD = [
    *(None, True, False, 0, -1, 2, 2**31 - 1, 2**31, 2**63, -(2**63) - 1, 10**30, 0.5, 1e308, -1e-320, float("nan")),
    *("", " ", "\x00", "\ud800", "🌶" * 70, "<|im_end|>", "{{ 1 }}", "%s {0} \\1", "{", "{}", "[]", "null", "a" * 600),
    *([], [[]], [None], [""], [0, "a"], [{}], {}, {"": None}, {"type": "text"}, {"\n": {"$ref": "#"}}),
]


def places(value):
    """Every (container, key) in a JSON value."""
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(child)


def mutated(body, rng):
    body = json.loads(json.dumps(body))
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not body:
            break
        container, key = rng.choice(list(places(body)))
        donor, donor_key = rng.choice(list(places(rng.choice(GOOD)[1])))
        action = rng.random()
        if action < 0.15:
            del container[key]
        elif action < 0.3 and isinstance(container, dict):
            container[str(donor_key)] = copy.deepcopy(donor[donor_key])
        else:
            container[key] = copy.deepcopy(donor[donor_key] if action < 0.45 else rng.choice(ODD))
    text = bytearray(json.dumps(body).encode())
    if rng.random() < 0.1:
        text[rng.randrange(len(text))] = rng.randrange(256)
    return bytes(text)


@pytest.mark.parametrize(("path", "body"), GOOD, ids=[path for path, _ in GOOD])
def test_no_mutation_of_a_good_request_gets_a_500(http, server, backend, path, body):
    backend.tokens_per_step = 64
    good = http.post(path, json=body)
    assert good.status_code == 200, good.text
    rng, statuses = random.Random(f"{path} {len(body)}"), set()
    for _ in range(300):
        content = mutated(body, rng)
        response = http.post(path, content=content)
        statuses.add(response.status_code)
        assert response.status_code in (200, 400, 404), (content, response.text, server.logs())
        if response.status_code == 200:
            assert b'data: {"error"' not in response.content, (content, response.text)
        else:
            error = response.json()["error"]
            assert 0 < len(error if path.startswith("/v2") else error["message"]) < 2000, (content, error)
    assert {200, 400} <= statuses
    wait_until(lambda: not backend.sequences and server.metric("num_requests_in_flight") == 0)
