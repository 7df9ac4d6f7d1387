"""Adapt and tell: what other servers' clients send is taken, and whatever is not honoured as sent is told."""

import json

import httpx
import pytest

from tests.support import shared_data
from tests.support.fake_backend import FakeBackend
from tests.support.processes import frontend, wait_until
from tests.support.text import small
from tokenwire._common.notes import MAX_NOTES, Notes, misspelling_of
from tokenwire.client import Client, RequestError
from tokenwire_frontend.api.openai import requests

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
BODY = {"messages": HI, "seed": 1}


def rendered(http, body):
    response = http.post("/v1/render", content=json.dumps(body))
    assert response.status_code == 200, response.text
    reply = response.json()
    return (reply["token_ids"], reply["sampling"]), [(note["kind"], note["field"]) for note in reply["notes"]]


def said(*messages):
    return {"messages": [*HI, *messages]}


@pytest.mark.parametrize(
    ("sent", "clean"),
    [
        (
            {"temperature": "0.5", "top_k": 5.0, "ignore_eos": "true"},
            {"temperature": 0.5, "top_k": 5, "ignore_eos": True},
        ),
        ({"n_predict": 3, "repeat_penalty": 1.5}, {"max_tokens": 3, "repetition_penalty": 1.5}),
        ({"max_new_tokens": 3, "do_sample": False}, {"max_tokens": 3, "temperature": 0}),
        ({"stop_sequences": ["a", "", None], "bad_words": "b"}, {"stop": "a", "bad_words": ["b"]}),
        ({"logit_bias": [[5, False], [6, 2]], "logits_processors": []}, {"logit_bias": {"5": -100, "6": 2}}),
        ({"logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
        ({"logprobs": 0, "guided_regex": "", "guided_json": ""}, {}),
        ({"think": "low"}, {"reasoning_effort": "low"}),
        ({"top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
        ({"mirostat": 0, "typical_p": 1.0, "cache_prompt": True, "grammar": "", "store": False, "lora": []}, {}),
        ({"tool_choice": {"type": "auto"}, "response_format": {}, "add_special_tokens": False}, {}),
        ({"response_format": {"type": "json_object", "schema": {"type": "null"}}}, {"guided_json": {"type": "null"}}),
        ({"response_format": {"type": "json_object"}, "json_schema": {"const": 1}}, {"guided_json": {"const": 1}}),
        ({"functions": [{"name": "f"}]}, {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        ({"messages": [{"role": "user", "content": {"type": "input_text", "text": "Hi"}}]}, {}),
        (said({"role": "assistant", "refusal": "No."}), said({"role": "assistant", "content": "No."})),
        (
            said({"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, {"text": "b"}]}),
            said({"role": "assistant", "content": "b", "reasoning": "a", "reasoning_content": "a"}),
        ),
        (
            said({"role": "assistant", "function_call": {"name": "f"}}, {"role": "function", "content": "1"}),
            said({"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}, {"role": "tool", "content": "1"}),
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_another_spelling_means_the_same_and_needs_no_note(http, sent, clean):
    assert rendered(http, BODY | sent) == (rendered(http, BODY | clean)[0], [])


@pytest.mark.parametrize(
    ("sent", "clean", "kind", "field"),
    [
        ({"litellm_call_id": "a"}, {}, "unknown_field", "litellm_call_id"),
        ({"messages": [HI[0] | {"time": 5}]}, {}, "unknown_field", "messages[0].time"),
        ({"top_a": 0.5}, {}, "ignored_field", "top_a"),
        ({"mode": "instruct"}, {}, "ignored_field", "mode"),
        ({"tools": [{"name": "f"}] * 2}, {"tools": [{"name": "f"}]}, "ignored_field", "tools[1]"),
        ({"store": True}, {}, "ignored_field", "store"),
        ({"best_of": 3}, {}, "ignored_field", "best_of"),
        ({"guided_decoding_backend": "outlines"}, {}, "ignored_field", "guided_decoding_backend"),
        ({"max_tokens": 2, "n_predict": 3}, {"max_tokens": 2}, "ignored_field", "n_predict"),
        ({"enable_thinking": False}, {}, "ignored_field", "chat_template_kwargs.enable_thinking"),
        *[({"max_tokens": limit}, {}, "adapted_value", "max_tokens") for limit in (-1, 512, 10**12)],
        ({"top_p": 0}, {"top_k": 1}, "adapted_value", "top_p"),
        ({"logit_bias": {"5": -1000}}, {"logit_bias": {"5": -100}}, "adapted_value", "logit_bias"),
        ({"logprobs": True, "top_logprobs": -1}, {"logprobs": 20}, "adapted_value", "top_logprobs"),
        ({"stop": ["\ud83d \\ud83d \U0001f336"]}, {"stop": ["\ufffd \\ud83d \U0001f336"]}, "adapted_value", ""),
        (
            said({"role": "tool", "content": {"a": 1}}),
            said({"role": "tool", "content": '{"a": 1}'}),
            "adapted_message",
            "messages[1].content",
        ),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_what_is_adapted_or_left_out_is_told(http, sent, clean, kind, field):
    assert rendered(http, BODY | sent) == (rendered(http, BODY | clean)[0], [(kind, field)])


def test_a_seed_of_minus_one_is_random(http):
    assert len({rendered(http, BODY | {"seed": -1})[0][1]["seed"] for _ in range(2)}) == 2


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HI, "max_tokens": 1}),
        (CHAT, {"messages": HI, "max_tokens": 1, "stream": True}),
        ("/v1/completions", {"prompt": ["a", "b"], "max_tokens": 1}),
        ("/v1/embeddings", {"input": "a"}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [97]}),
        ("/v2/models/org/fake/generate", {"text_input": "a"}),
    ],
)
def test_notes_reach_the_header_and_the_counter_on_every_route(http, server, path, body):
    assert "x-tokenwire-notes" not in http.post(path, json=body).headers
    wait_until(lambda: server.metric("num_requests_in_flight") == 0)
    before = server.metric("request_notes_total", kind="unknown_field")
    response = http.post(path, json=body | {"from_a_proxy": 1, "store": True, "also\r\nthis": 1})
    assert (response.status_code, response.headers["x-tokenwire-notes"]) == (200, "unknown_field, ignored_field")
    wait_until(lambda: server.metric("request_notes_total", kind="unknown_field") == before + 2)
    assert server.logs().count("Note (unknown_field)") == 1


def test_the_python_client_reads_messages_as_http_does_and_gets_the_notes(http, server):
    messages = [
        {"role": "user", "content": ["Hi \ud83d", {"type": "text", "text": "!"}], "provider_specific_fields": {"a": 1}},
        {"role": "assistant", "refusal": None, "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]},
        {"role": "tool", "content": None},
    ]
    (token_ids, _), notes = rendered(http, {"messages": messages, "max_tokens": -1})
    with Client(server.address) as client:
        ours = client.render(messages, max_tokens=-1)
        assert (list(ours.token_ids), [note.kind for note in ours.notes]) == (token_ids, [kind for kind, _ in notes])
        first, *rest = client.stream(messages, max_tokens=-1)
        assert first.notes == ours.notes == client.generate(messages, max_tokens=-1).notes
        assert not any(piece.notes for piece in rest)


def test_notes_are_bounded_and_every_kind_is_kept(http):
    _, notes = rendered(http, BODY | {"max_tokens": -1} | {f"extra_{at}": 1 for at in range(200)})
    assert (len(notes), notes[-1]) == (MAX_NOTES + 1, ("adapted_value", "max_tokens"))


def test_strict_requests_refuses_what_would_get_a_note_and_the_log_says_why():
    with FakeBackend() as backend, frontend(backend, "--strict-requests") as server:
        with httpx.Client(base_url=server.url, trust_env=False) as http, Client(server.address) as client:
            assert http.post(CHAT, json=BODY | {"max_tokens": 1, "user": "u"}).status_code == 200
            for path, body in [(CHAT, BODY), ("/v1/render", BODY), ("/v1/embeddings", {"input": "a"})]:
                response = http.post(path, json=body | {"from_a_proxy": 1})
                assert (response.status_code, response.json()["error"]["param"]) == (400, "from_a_proxy")
            with pytest.raises(RequestError, match="--strict-requests"):
                client.generate("a", max_tokens=-1)
            assert http.post("/v1/nothing", json={}).status_code == 404
        wait_until(lambda: "POST /v1/nothing: there is no such route" in server.logs())
        assert "from_a_proxy was left out" in server.logs()
        assert server.metric("requests_total", api="openai", outcome="model_not_found") == 0


@pytest.mark.parametrize(
    ("name", "right"),
    [("max_token", "max_tokens"), ("Top-P", "top_p"), ("stpo", "stop"), ("time", None), ("x", None), ("temp", None)],
)
def test_a_misspelling_is_one_or_two_edits_from_a_known_name(name, right):
    assert misspelling_of(name, ["max_tokens", "top_k", "top_p", "stop", "name", "n", "temperature"]) == right


def test_requests_from_public_reports_give_a_prompt():
    for case in map(json.loads, shared_data("../cases/requests.jsonl").read_text().splitlines()):
        model = small(chat_template=str(shared_data(f"templates/{case['template']}.jinja")))
        if case["path"] == "/v1/embeddings":
            assert model.prepare_pooling(requests.read_embeddings(case["body"]).request, Notes())
        else:
            assert model.prepare(requests.read_render(case["body"]).requests[0], 0).token_ids, case["report"]


@pytest.mark.parametrize(
    ("extra", "field"),
    [
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"kv_transfer_params": {"prompt_token_ids": [1, 2]}}, "kv_transfer_params.prompt_token_ids"),
        ({"use_beam_search": True, "top_p": 0.5}, "top_p"),
        ({"length_penalty": 2}, "length_penalty"),
    ],
)
@pytest.mark.parametrize("path", ["/v1/render", f"{CHAT}/render"])
def test_a_note_names_the_field_as_it_was_sent(http, path, extra, field):
    reply = http.post(path, json=BODY | extra).json()
    (note,) = reply["notes"]
    assert note["field"] == note["message"].split()[0] == field
    assert reply["token_ids"] == rendered(http, BODY)[0][0]
