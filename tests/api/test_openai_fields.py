"""Every field of a request reaches the backend, is harmless, gets a note, or gets a 400 that names it."""

import json
import typing

import pytest
from openai.types import CompletionCreateParams, EmbeddingCreateParams
from openai.types.chat import CompletionCreateParams as ChatCreateParams

from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai import requests

CHAT, COMPLETE, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
HI = [{"role": "user", "content": "Hi"}]
BASE = {
    CHAT: {"messages": HI, "max_tokens": 4},
    COMPLETE: {"prompt": "Hi", "max_tokens": 4},
    EMBED: {"input": "Hi"},
    "/v1/render": {},
    "/tokenize": {},
    "/detokenize": {},
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def sent(http, backend, path, fields):
    response = http.post(path, json=BASE[path] | fields)
    assert response.status_code == 200, response.text
    submit = backend.submits[-1]
    submit.ClearField("id")
    submit.ClearField("request_id")
    return submit


@pytest.mark.parametrize("path", [CHAT, COMPLETE])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", 0),
        ("temperature", 1e-40),
        ("top_p", 1e-9),
        ("top_k", 3),
        ("min_p", 0.25),
        ("seed", 0),
        ("seed", -(2**63)),
        ("repetition_penalty", 2),
        ("presence_penalty", -1.5),
        ("frequency_penalty", 0.5),
        ("max_tokens", 3.0),
        ("min_tokens", 2),
        ("ignore_eos", True),
        ("stop_token_ids", [5, 6]),
        ("allowed_token_ids", [5]),
        ("prompt_logprobs", 1),
    ],
)
def test_a_sampling_field_reaches_the_backend(http, backend, path, field, value):
    assert getattr(sent(http, backend, path, {field: value}).sampling, field) == value


@pytest.mark.parametrize("path", [CHAT, COMPLETE])
def test_fields_that_change_shape_reach_the_backend(http, backend, path):
    fields = {
        "max_completion_tokens": 2,
        "logit_bias": {"7": -100},
        "bad_words": ["no"],
        "logits_processors": {"Force": {"z": 1, "a": [2]}},
        "priority": -3,
        "cache_salt": "tenant",
    }
    submit = sent(http, backend, path, fields)
    sampling = submit.sampling
    assert (submit.priority, submit.cache_salt, sampling.max_tokens) == (-3, "tenant", 2)
    assert (dict(sampling.logit_bias), dict(sampling.logits_processors)) == ({7: -100}, {"Force": '{"z":1,"a":[2]}'})
    assert list(b"no") in [list(word.token_ids) for word in sampling.bad_words]


@pytest.mark.parametrize("path", [CHAT, COMPLETE])
@pytest.mark.parametrize(
    ("fields", "form"),
    [
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "boolean"}}}},
            {"json": '{"type":"boolean"}'},
        ),
        ({"guided_json": {"type": "null"}, "response_format": {"type": "text"}}, {"json": '{"type":"null"}'}),
        ({"guided_json": '{"type": "null"}'}, {"json": '{"type": "null"}'}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_choice": ["a", "b"]}, {"choice": ["a", "b"]}),
        ({"guided_grammar": 'start: "a"'}, {"grammar": 'start: "a"'}),
        ({"structured_outputs": {"json": {}}}, {"json": "{}"}),
        ({"structured_outputs": {"regex": "a+", "json": None}}, {"regex": "a+"}),
        ({"structured_outputs": {"choice": ["a"]}}, {"choice": ["a"]}),
        ({"structured_outputs": {"grammar": 'start: "a"'}}, {"grammar": 'start: "a"'}),
    ],
)
def test_each_spelling_of_a_constraint_takes_effect(http, backend, path, fields, form):
    assert http.post("/v1/render", json=BASE[path] | fields).json()["sampling"]["structured_outputs"] == form
    assert sent(http, backend, path, fields).sampling.grammar


def test_every_sampling_field_of_the_protobuf_can_be_set_by_http():
    body = {"prompt": "a", "stop": "a", "bad_words": ["a"], "logit_bias": {"1": 1}}
    body |= {name: [1] for name in ("stop_token_ids", "allowed_token_ids", "logprob_token_ids")}
    body |= {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    body |= {"logits_processors": {"A": {}}, "structured_outputs": {"regex": "a"}}
    for field in pb.Sampling.DESCRIPTOR.fields:
        body.setdefault(field.name, True if field.type == field.TYPE_BOOL else 1)
    (request,) = requests.read_completion(body).requests
    unset = set(pb.Sampling.DESCRIPTOR.fields_by_name) - {field.name for field, _ in request.sampling.ListFields()}
    assert unset == {"clamp_max_tokens"}  # only the Messages API sets it


def test_fields_that_shape_the_text_take_effect(http, say):
    def text(**fields):
        return http.post(COMPLETE, json={"prompt": "a", **fields}).json()["choices"][0]["text"]

    say("x.y")
    assert (text(stop=["."]), text(stop=".", include_stop_str_in_output=True)) == ("x", "x.")
    more = {"ignore_eos": True, "max_tokens": 4}
    assert (text(**more), text(**more, skip_special_tokens=False)) == ("x.y", "x.y<|im_end|>")


def test_fields_that_shape_the_prompt_take_effect(http):
    def prompt(messages=HI, **fields):
        response = http.post("/v1/render", json={"messages": messages, **fields})
        assert response.status_code == 200, response.text
        return response.json()["prompt"]

    assert prompt([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]) == prompt()
    assert prompt(add_generation_prompt=False).endswith("Hi<|im_end|>\n")
    assert prompt([*HI, {"role": "assistant", "content": "It is"}], continue_final_message=True).endswith("\nIt is")
    assert prompt(reasoning_effort="low") == prompt(chat_template_kwargs={"reasoning_effort": "low"}) != prompt()
    properties = {"zebra": {"type": "string"}, "apple": {"type": "number", "maximum": 1.5}}
    tool = {"function": {"parameters": {"properties": properties, "type": "object"}, "name": "f"}, "type": "function"}
    assert json.dumps(tool) in prompt(tools=[tool])


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("none", pb.ToolChoice(mode=pb.TOOL_MODE_NONE)),
        ("auto", pb.ToolChoice(mode=pb.TOOL_MODE_AUTO)),
        ("required", pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED)),
        ({"type": "function", "function": {"name": "f"}}, pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED, name="f")),
    ],
)
def test_tool_choice_is_translated(choice, expected):
    body = {"messages": HI, "tools": [TOOL], "tool_choice": choice, "parallel_tool_calls": False}
    chat = requests.read_chat_completion(body).requests[0].chat
    assert chat.tool_choice == expected
    assert chat.HasField("parallel_tool_calls") and not chat.parallel_tool_calls


@pytest.mark.parametrize(
    ("path", "types"), [(CHAT, ChatCreateParams), (COMPLETE, CompletionCreateParams), (EMBED, EmbeddingCreateParams)]
)
def test_null_means_unset_for_every_field_that_the_client_knows(http, backend, path, types):
    names = {name for each in typing.get_args(types) or [types] for name in each.__annotations__}
    seed = {} if path == EMBED else {"seed": 1}
    nulls = dict.fromkeys({*names, "made_up"} - BASE[path].keys())
    assert sent(http, backend, path, nulls | seed) == sent(http, backend, path, seed)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"metadata": {"a": "b"}, "store": False, "service_tier": "auto", "prompt_cache_key": "k"}),
        (CHAT, {"modalities": ["text"], "logprobs": False, "top_logprobs": 0, "functions": [], "tools": []}),
        (CHAT, {"response_format": {"type": "text"}, "stop": [], "logit_bias": {}, "stream_options": {}}),
        (COMPLETE, {"best_of": 1, "suffix": "", "use_beam_search": False, "length_penalty": 1.0, "echo": False}),
    ],
)
def test_harmless_fields_and_defaults_change_nothing(http, backend, path, fields):
    assert sent(http, backend, path, fields | {"seed": 1}) == sent(http, backend, path, {"seed": 1})


def user(**fields):
    return {"messages": [{"role": "user", "content": "Hi", **fields}]}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"temprature": 0}, "temprature"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"maxTokens": 1}, "maxTokens"),
        (CHAT, {"mesages": HI}, "mesages"),
        (CHAT, user(contnet="Hi"), "messages[0].contnet"),
        (CHAT, {"stream_options": {"include_useage": True}}, "stream_options.include_useage"),
        (CHAT, {f"extra_{at}": 1 for at in range(300)}, "extra_256"),
        (CHAT, {"n_predict": "many", "max_tokens": None}, "n_predict"),
        (CHAT, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (CHAT, {"temperature": "nan"}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temperature": 10**400}, "temperature"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"max_tokens": 1.5}, "max_tokens"),
        (CHAT, {"max_completion_tokens": 511}, "max_completion_tokens"),
        (CHAT, {"seed": 2**63}, "seed"),
        (CHAT, {"priority": -(2**31) - 1}, "priority"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"logprobs": True, "top_logprobs": 1_000_000}, "top_logprobs"),
        (CHAT, {"stop_token_ids": [None]}, "stop_token_ids"),
        (CHAT, {"stop_token_ids": [2**40]}, "stop_token_ids"),
        *[(CHAT, {"logit_bias": {key: -100}}, "logit_bias") for key in ("100257", "-1", "x", "١", "9" * 30)],
        (CHAT, {"logit_bias": {"1": "high"}}, "logit_bias"),
        (CHAT, {"logits_processors": ["Force"]}, "logits_processors"),
        (CHAT, {"logits_processors": {"os.system": {}}}, "logits_processors"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        (CHAT, {"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
        (CHAT, {"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        (CHAT, {"guided_json": "{"}, "guided_json"),
        (CHAT, {"guided_choice": []}, "guided_choice"),
        (CHAT, {"tools": ["f"]}, "tools[0]"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"type": "custom"}}, "tool_choice.type"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]"),
        (CHAT, user(role=None), "messages[0].role"),
        (CHAT, user(content=5), "messages[0].content"),
        (CHAT, user(audio={"id": "a"}), "messages[0].audio"),
        (CHAT, user(content=[{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages[0].content"),
        (CHAT, user(content=[{"type": "input_audio"}]), "messages[0].content[0].type"),
        (COMPLETE, {"suffix": "end"}, "suffix"),
        (COMPLETE, {"use_beam_search": True, "bad_words": ["a"]}, "bad_words"),
        (COMPLETE, {"tools": [TOOL]}, "tools"),
        *[
            (COMPLETE, {"prompt": prompt}, "prompt")
            for prompt in (None, "", [], [[]], [-1], [2**31], ["a", 1], [[1], 2], [True], {}, ["a"] * 2049, "a" * 600)
        ],
        (COMPLETE, {"prompt": ["a"] * 2000, "stop": "x" * 10_000}, "prompt"),
        (EMBED, {"encoding_format": "int8"}, "encoding_format"),
        (EMBED, {"dimensions": 0}, "dimensions"),
        (EMBED, {"input": []}, "input"),
        ("/v1/render", {"prompt": "a", "messages": HI}, "prompt"),
        ("/v1/render", {"prompt": ["a", "b"]}, "prompt"),
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [99999]}, "tokens"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_gets_a_400_that_names_it(http, backend, path, fields, param):
    response = http.post(path, json=BASE[path] | fields)
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert param in error["message"] and len(error["message"]) < 400
    assert not backend.submits


@pytest.mark.parametrize("path", BASE)
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"temperature": 1e999}', "out of range"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "out of range"),
        (b'{"prompt": "\\ud83c\\udf36",}', "trailing comma"),
        (b'{"tools": ' + b"[" * 100_000, "nested too deeply"),
        (b"[]", "must be a JSON object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_body_that_is_not_a_json_object_gets_a_400(http, path, body, reason):
    response = http.post(path, content=body)
    assert (response.status_code, reason in response.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize("field", ["guided_json", "chat_template_kwargs", "tools", "logits_processors", "modalities"])
def test_nesting_near_the_parsers_own_limit_gets_a_400(http, field):
    for depth in range(880, 1010, 7):
        value = '{"Force":' * depth + "{}" + "}" * depth
        value = f"[{value}]" if field == "tools" else value
        response = http.post(CHAT, content=f'{{"messages": {json.dumps(HI)}, "{field}": {value}}}')
        assert response.status_code == 400, (depth, response.text)


@pytest.mark.parametrize("fields", [{"temperature": float("nan")}, {"stop": {"a"}}])
def test_a_body_given_as_a_dict_is_checked_as_strictly(fields):
    with pytest.raises(RequestError, match="not valid JSON"):
        requests.read_completion({"prompt": "a"} | fields)
