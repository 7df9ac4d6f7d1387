"""The scripted backend follows no grammar, so it can write what only the check can catch."""

import json

import openai
import pytest

from tokenwire.client import Client
from tokenwire.errors import RequestError

SCHEMA = {"type": "object", "properties": {"ids": {"type": "array", "uniqueItems": True}}}
GOOD, BAD = '{"ids": [1, 2]}', '{"ids": [1, 1]}'
FAULT = r"at \$\.ids, \[1, 1\] has non-unique elements \(#/properties/ids/uniqueItems\)"
ASK = {"model": "org/fake", "messages": [{"role": "user", "content": "Hi"}]}


def answering(schema):
    return ASK | {"response_format": {"type": "json_schema", "json_schema": {"name": "out", "schema": schema}}}


def calling(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


def test_an_answer_that_passes_is_returned_with_a_note(http, say):
    say(GOOD)
    reply = http.post("/v1/chat/completions", json=answering(SCHEMA) | {"n": 2})
    assert [choice["message"]["content"] for choice in reply.json()["choices"]] == [GOOD, GOOD]
    assert reply.headers["x-tokenwire-notes"] == "unenforced_schema"
    [note] = http.post("/v1/render", json=answering(SCHEMA)).json()["notes"]
    assert "#/properties/ids/uniqueItems" in note["message"]
    echoed = http.post("/v1/completions", json={"prompt": "Hi", "echo": True, "guided_json": SCHEMA})
    assert echoed.json()["choices"][0]["text"] == "Hi" + GOOD


def test_an_answer_that_fails_never_gets_a_finish_reason(client, server, say):
    say(BAD)
    with pytest.raises(openai.InternalServerError, match=FAULT):
        client.chat.completions.create(**answering(SCHEMA))
    with pytest.raises(openai.APIError, match=FAULT):
        for chunk in client.chat.completions.create(**answering(SCHEMA), stream=True):
            assert not chunk.choices[0].finish_reason
    with Client(server.address) as grpc_client, pytest.raises(RequestError, match=FAULT):
        grpc_client.generate(ASK["messages"], structured_outputs={"json": SCHEMA})


def test_an_answer_that_is_cut_off_is_never_taken_for_whole(client, say):
    say(BAD)
    assert client.chat.completions.create(**answering(SCHEMA), max_tokens=5).choices[0].finish_reason == "length"
    for settings in ({"max_tokens": len(BAD)}, {"stop": "]"}):
        with pytest.raises(openai.InternalServerError, match="failed its check"):
            client.chat.completions.create(**answering(SCHEMA), **settings)


def test_every_call_is_checked(client, say):
    ask = ASK | {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]}
    say("No call.")
    assert client.chat.completions.create(**ask).choices[0].message.content == "No call."
    say(calling(GOOD) * 2)
    assert len(client.chat.completions.create(**ask).choices[0].message.tool_calls) == 2
    say(calling(BAD) + calling(GOOD))
    with pytest.raises(openai.InternalServerError, match=f"the tool .?'f.?': {FAULT}"):
        client.chat.completions.create(**ask)


@pytest.mark.slow
def test_a_check_that_would_not_end_fails_its_own_request(client, say):
    say(json.dumps("a" * 60))
    with pytest.raises(openai.InternalServerError, match="took more than 2 s"):
        client.chat.completions.create(**answering({"pattern": r"^(a|aa)+\1[bc]"}))
    say(GOOD)
    assert client.chat.completions.create(**answering(SCHEMA)).choices[0].message.content == GOOD
