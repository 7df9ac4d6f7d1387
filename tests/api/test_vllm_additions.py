"""vLLM's fields and routes beyond OpenAI's."""

import json

import pytest

from tests.support.text import KINDS, chat, complete, prepare, small, user
from tokenwire.client import Client, RequestError
from tokenwire.v1 import inference_pb2 as pb

CHAT, MODEL = "/v1/chat/completions", "org/fake"
HI = [{"role": "user", "content": "Hi"}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def chunks(http, path, body):
    lines = http.post(path, json=body | {"stream": True}).text.split("\n\n")
    return [json.loads(line[6:]) for line in lines[:-2]]


def test_the_stream_helper_gets_each_logprob_once(client, say):
    say("Hello")
    with client.chat.completions.stream(model=MODEL, messages=HI, logprobs=True) as stream:
        (choice,) = stream.get_final_completion().choices
    assert [entry.token for entry in choice.logprobs.content] == list(choice.message.content) == list("Hello")


def test_continuous_usage_is_in_every_chunk(http, say):
    say("Hello")
    options = {"include_usage": True, "continuous_usage_stats": True}
    first, *rest, last = chunks(http, CHAT, {"messages": HI, "stream_options": options})
    assert (first["choices"][0]["delta"], first["usage"]["completion_tokens"]) == (
        {"role": "assistant", "content": ""},
        0,
    )
    text = ""
    for chunk in rest:
        text += chunk["choices"][0]["delta"].get("content", "")
        assert chunk["usage"]["completion_tokens"] == len(text) + bool(chunk["choices"][0]["finish_reason"])
    assert (last["choices"], last["usage"]) == ([], rest[-1]["usage"])
    assert first["usage"]["total_tokens"] == last["usage"]["prompt_tokens"]


def test_reasoning_has_both_names_and_can_be_left_out(http, say):
    say("<think>Hm.</think>Yes")
    message = http.post(CHAT, json={"messages": HI}).json()["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "Yes", "reasoning": "Hm.", "reasoning_content": "Hm."}
    for hidden in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        message = http.post(CHAT, json={"messages": HI, **hidden}).json()["choices"][0]["message"]
        assert message == {"role": "assistant", "content": "Yes"}


def test_functions_get_a_function_call(http, say):
    say(CALL + CALL)
    body = {"messages": HI, "functions": [{"name": "f"}]}
    (choice,) = http.post(CHAT, json=body).json()["choices"]
    assert choice["finish_reason"] == "function_call"
    assert choice["message"] == {
        "role": "assistant",
        "content": None,
        "function_call": {"name": "f", "arguments": '{"a": 1}'},
    }
    deltas = [chunk["choices"][0]["delta"].get("function_call", {}) for chunk in chunks(http, CHAT, body)]
    assert "".join(delta.get("name", "") + delta.get("arguments", "") for delta in deltas) == 'f{"a": 1}'


def test_allowed_tools_narrow_the_grammar_and_not_the_prompt(http, backend):
    first, second = ({"type": "function", "function": {"name": name}} for name in ("first", "second"))
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [second]}}
    http.post(CHAT, json={"messages": HI, "tools": [first, second], "tool_choice": choice, "max_tokens": 1})
    (submit,) = backend.submits
    grammar = submit.sampling.grammar.any_of[0].grammar
    assert "second" in grammar and "first" not in grammar
    assert b"first" in bytes(id for id in submit.prompt_token_ids if id < 256)


def test_tokens_as_ids_and_the_prompts_text(http, say):
    say("a")
    extra = {"return_tokens_as_token_ids": True, "return_prompt_text": True, "max_tokens": 1}
    chat = http.post(CHAT, json={"messages": HI, "logprobs": True, "top_logprobs": 1} | extra).json()
    (entry,) = chat["choices"][0]["logprobs"]["content"]
    assert entry["token"] == entry["top_logprobs"][0]["token"] == "token_id:97"
    assert chat["prompt_text"] == http.post("/v1/render", json={"messages": HI}).json()["prompt"]
    completion = http.post("/v1/completions", json={"prompt": "b", "logprobs": 2} | extra).json()
    assert completion["choices"][0]["logprobs"]["top_logprobs"] == [{"token_id:97": -0.5, "token_id:98": -1.5}]


@pytest.mark.parametrize(
    ("path", "body", "kept"),
    [
        ("/v1/completions", {"prompt": "abcdef", "truncate_prompt_tokens": 2}, b"ef"),
        ("/v1/completions", {"prompt": [1, 2, 3], "truncate_prompt_tokens": 2, "truncation_side": "right"}, b"\1\2"),
        (
            "/v1/completions",
            {"prompt": "a" * 900 + "b" * 500, "truncate_prompt_tokens": -1, "max_tokens": 12},
            b"b" * 500,
        ),
        ("/v1/embeddings", {"input": "abcdef", "truncate_prompt_tokens": 2}, b"ab"),
        ("/v1/embeddings", {"input": "a" * 512 + "b", "truncate_prompt_tokens": 9999}, b"a" * 512),
    ],
    ids=range(5),
)
def test_a_prompt_is_cut_on_request(http, backend, path, body, kept):
    assert http.post(path, json=body).status_code == 200
    assert bytes(list(backend.submits[-1].prompt_token_ids)) == kept


@pytest.mark.parametrize("kind", KINDS)
def test_special_tokens_can_be_switched_and_survive_truncation(kind):
    model = small(kind)
    bos, *plain = model.encoder.encode("Hello the world", add_special_tokens=True)

    def ids(**fields):
        return model.prepare(pb.GenerateRequest(**fields), 0).token_ids

    assert complete(model, "Hello the world").token_ids == [bos, *plain]
    assert ids(prompt="Hello the world", add_special_tokens=False) == plain
    assert ids(prompt="Hello the world", truncate_prompt_tokens=2) == [bos, plain[-1]]
    assert ids(chat={"messages": HI}, add_special_tokens=True) == [bos, *prepare(model, user("Hi")).token_ids]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [user("a" * 600)]}),
        (CHAT, {"messages": [user("a" * 100_000)], "stream": True}),
        (CHAT, {"messages": HI, "max_completion_tokens": 511}),
        ("/v1/completions", {"prompt": "a" * 512, "max_tokens": -1}),
        ("/v1/embeddings", {"input": "a" * 600}),
    ],
    ids=range(5),
)
def test_an_overflow_has_the_words_that_clients_look_for(http, path, body):
    error = http.post(path, json=body).json()["error"]
    assert error["message"].startswith("This model's maximum context length is 512 tokens.")
    assert "context_length_exceeded" in error["message"] and error["code"] == "invalid_request"


def test_the_render_routes_give_what_generation_submits(http, backend):
    body = {"messages": HI, "seed": 1, "max_tokens": 2, "request_id": "mine"}
    rendered = http.post(f"{CHAT}/render", json=body).json()
    assert http.post("/invocations", json=body).json()["id"] == rendered["request_id"] == "chatcmpl-mine"
    assert (rendered["token_ids"], rendered["sampling_params"]["seed"]) == (backend.submits[0].prompt_token_ids, 1)
    several = http.post("/v1/completions/render", json={"prompt": ["a", "b"], "model": "pirate"}).json()
    assert [(each["model"], each["token_ids"]) for each in several] == [("pirate", [97]), ("pirate", [98])]


def test_the_tokenizer_is_described(http, server):
    info = http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["added_tokens_decoder"]["257"]) == ("<|im_end|>", {"content": "<|im_end|>"})
    with Client(server.address) as client:
        assert "<tool_call>" in client.tokenizer_info().chat_template == info["chat_template"]
    assert http.post("/tokenize", json={"prompt": "a b", "return_token_strs": True}).json()["token_strs"] == list("aĠb")


def test_equal_greedy_requests_get_equal_choices(http):
    body = {"messages": HI, "temperature": 0, "max_tokens": 3}
    first, second = (http.post(CHAT, json=body).json() for _ in range(2))
    assert first["choices"] == second["choices"]
    assert "metrics" not in first


def test_beams_end_no_earlier_than_min_tokens_and_stream_at_the_end(http, say):
    say("a")  # then EOS is the likeliest token at every position
    body = {"prompt": ["x", "y"], "use_beam_search": True, "n": 2, "min_tokens": 3, "return_token_ids": True}
    choices = [chunk["choices"][0] for chunk in chunks(http, "/v1/completions", body)]
    assert sorted(choice["index"] for choice in choices) == [0, 1, 2, 3]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    assert min(len(choice["token_ids"]) for choice in choices) == 4  # three, and EOS


def test_tools_that_the_template_has_no_place_for_count_as_no_tokens():
    model = small(template="{% for each in messages %}{{ each.content }}{% endfor %}")
    tools = [{"type": "function", "function": {"name": "f"}}]
    counted = model.tokenize(pb.TokenizeRequest(chat=chat(user("Hi"), tools=tools)))
    assert counted.token_ids == prepare(model, user("Hi")).token_ids
    assert [(note.kind, note.field) for note in counted.notes] == [("ignored_field", "tools")]
    with pytest.raises(RequestError, match="would drop tools"):
        prepare(model, user("Hi"), tools=tools)
