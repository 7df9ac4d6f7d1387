"""/v1/chat/completions/batch, against the same conversations sent one by one."""

import json

import pytest

from tests.support.processes import wait_until
from tests.support.text import WEATHER, user

CHAT, BATCH = "/v1/chat/completions", "/v1/chat/completions/batch"
CONVERSATIONS = [[user("Hi")], [{"role": "system", "content": "Be brief."}, user("Why?")], [user("Bye now")]]
LINKED_IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}]}


@pytest.fixture(autouse=True)
def reply_by_prompt(backend):
    backend.script = lambda submit: list(f"{len(submit.prompt_token_ids)} tokens".encode())


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"n": 2, "logprobs": True, "top_logprobs": 1, "return_token_ids": True, "prompt_logprobs": 1},
        {"model": "pirate", "tools": [WEATHER], "reasoning_effort": "low", "max_tokens": 2},
    ],
)
def test_each_conversation_gets_what_it_would_alone(http, fields):
    fields = fields | {"seed": 7}
    alone = [http.post(CHAT, json=fields | {"messages": each}).json() for each in CONVERSATIONS]
    batch = http.post(BATCH, json=fields | {"messages": CONVERSATIONS}).json()
    expected = [
        choice | {name: reply[name] for name in ("prompt_token_ids", "prompt_logprobs")}
        for reply in alone
        for choice in reply["choices"]
    ]
    assert batch["choices"] == [choice | {"index": index} for index, choice in enumerate(expected)]
    assert (batch["object"], batch["model"]) == ("chat.completion", alone[0]["model"])
    assert batch["usage"]["total_tokens"] == sum(reply["usage"]["total_tokens"] for reply in alone)


def test_the_chunks_join_to_the_whole(http):
    body = {"messages": CONVERSATIONS, "n": 2, "return_token_ids": True}
    whole = http.post(BATCH, json=body).json()
    stream = http.post(BATCH, json=body | {"stream": True, "stream_options": {"include_usage": True}})
    *chunks, last = (json.loads(event[6:]) for event in stream.text.split("\n\n")[:-2])
    assert last["usage"] == whole["usage"]
    for choice in whole["choices"]:
        pieces = [each for chunk in chunks for each in chunk["choices"] if each["index"] == choice["index"]]
        assert "".join(each["delta"].get("content", "") for each in pieces) == choice["message"]["content"]
        assert pieces[0]["prompt_token_ids"] == choice["prompt_token_ids"]


def test_a_note_on_any_conversation_is_told(http):
    reply = http.post(BATCH, json={"messages": [[user("Hi")], [user("Hi") | {"colour": "red"}]], "mirostat": 2})
    assert set(reply.headers["x-tokenwire-notes"].split(", ")) == {"ignored_field", "unknown_field"}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": []}, "messages", "has 0 conversations"),
        ({"messages": [[user("a")]] * 2049}, "messages", "from 1 to 2048"),
        ({"messages": [[user("a")] * 10_001] * 2}, "messages", "20002 messages in all"),
        ({"messages": [[user("a")]] * 200, "documents": [{"text": "a" * 100_000}]}, "messages", "settings this large"),
        ({"messages": [user("a")]}, "messages[0]", "a list of messages"),
        ({"messages": [[user("a")], []]}, "messages[1]", "is empty"),
        ({"messages": [[user("a")], [user("a"), 5]]}, "messages[1][1]", "must be a JSON object"),
        ({"messages": [[LINKED_IMAGE]]}, "messages[0][0].content", "data URL"),
        ({"messages": [[user("a")], [user("a" * 600)]]}, "messages", "(at conversation 1)"),
        ({"kv_transfer_params": {"prompt_token_ids": [1]}}, "kv_transfer_params.prompt_token_ids", "single prompt"),
    ],
    ids=range(10),
)
def test_refusals(http, backend, fields, param, words):
    reply = http.post(BATCH, json={"messages": CONVERSATIONS} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]
    wait_until(lambda: not backend.sequences)


def test_closing_the_connection_ends_every_conversation(http, backend):
    backend.frozen = True
    with http.stream("POST", BATCH, json={"messages": CONVERSATIONS, "stream": True}):
        assert len(backend.sequences) == len(CONVERSATIONS)
    wait_until(lambda: not backend.sequences)
