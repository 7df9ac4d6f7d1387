"""Sampling settings, limits, and the calls beside generation."""

import json
import math
import random

import pytest

from tests.support.text import KINDS, WEATHER, chat, complete, ids_of, prepare, served, small, small_files, user
from tokenwire._common.notes import Notes
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.core.served_model import ServedModel
from tokenwire_frontend.prompt.options import PromptOptions

BAD = {
    "temperature": [-0.1, math.nan, math.inf],
    "top_p": [-0.1, 1.1, math.nan],
    "top_k": [-2],
    "min_p": [-0.1, 1.1],
    "repetition_penalty": [-1, math.inf],
    "presence_penalty": [2.1, math.nan],
    "frequency_penalty": [-2.1],
    "n": [0, -1, 129],
    "max_tokens": [0, -3, 8191],
    "min_tokens": [-1, 8192],
    "logprobs": [-2, 21, 10**6],
    "prompt_logprobs": [-1, 21],
    "stop": [[""], ["x"] * 65, ["x" * 1025]],
    "stop_token_ids": [[-1], [100257], [1] * 1025],
    "allowed_token_ids": [[-1], [100257]],
    "logprob_token_ids": [[100257], [1] * 129],
    "bad_words": [[""], ["x"] * 1025, ["x" * 257]],
    "logit_bias": [{100257: -100}, {-1: 1}, {1: math.nan}],
    "logits_processors": [{"Unknown": "{}"}, {"Known": "[1]"}, {"Known": "{"}],
    "structured_outputs": [
        {},
        {"json_object": False},
        {"regex": "a", "choice": ["a"]},
        {"regex": ""},
        {"json": "{"},
        {"json": '{"const": NaN}'},
        {"json": '{"const": "\\ud800"}'},
        {"json": '{"not":' * 65 + "{}" + "}" * 65},
        {"json": '{"a":' + "[" * 100_000},
        {"grammar": "x" * (2**20 + 1)},
        {"choice": ["x"] * 10_001},
    ],
}


@pytest.fixture(scope="module")
def model():
    files = small_files()
    info = engine_pb2.EngineInfo(
        model="folder",
        max_model_len=8192,
        eos_token_ids=files.eos_token_ids,
        adapters=["lora"],
        embedding_size=4,
        logits_processors=["Known"],
    )
    return ServedModel(files, info, PromptOptions(served_model_name=("m", "alias")))


@pytest.mark.parametrize("field", BAD)
def test_a_bad_value_is_refused_by_name(model, field):
    for value in BAD[field]:
        with pytest.raises(RequestError, match=field) as caught:
            complete(model, **{field: value})
        assert (caught.value.field, caught.value.code) == (field, ErrorCode.INVALID)


def test_every_engine_setting_gets_the_requests_value(model):
    given = {
        "max_tokens": 9,
        "min_tokens": 2,
        "temperature": 0.5,
        "top_p": 0.5,
        "top_k": 3,
        "min_p": 0.25,
        "seed": -7,
        "stop_token_ids": [5],
        "ignore_eos": True,
        "logit_bias": {3: -100},
        "repetition_penalty": 2,
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "logits_processors": {"Known": '{"a": 1}'},
        "logprobs": 0,
        "prompt_logprobs": 2,
        "allowed_token_ids": [5],
        "logprob_token_ids": [7, 6],
    }
    assert set(engine_pb2.Sampling.DESCRIPTOR.fields_by_name) - set(given) == {"bad_words", "grammar"}
    request = pb.GenerateRequest(model="lora", prompt="Hi", sampling=given, priority=-3, cache_salt="s")
    submit = model.prepare(request, seed=1).reply().submit(0)
    assert submit.sampling == engine_pb2.Sampling(**given)
    assert (submit.adapter, submit.priority, submit.cache_salt) == ("lora", -3, "s")


def test_defaults_come_from_the_model_and_zero_is_a_value():
    config = {"temperature": 0.6, "top_k": 20, "top_p": "high", "repetition_penalty": 1.1, "max_new_tokens": 50}
    model = served(small_files(generation_config=config))
    sampling = model.prepare(pb.GenerateRequest(prompt="Hi"), seed=42).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed, sampling.max_tokens) == (
        0.6,
        20,
        1,
        42,
        50,
    )
    assert ["top_p" in warning for warning in model.warnings] == [True]
    sampling = model.prepare(
        pb.GenerateRequest(prompt="Hi", sampling={"temperature": 0, "top_k": -1, "seed": 0}), 42
    ).sampling
    assert (sampling.temperature, sampling.top_k, sampling.seed) == (0, 0, 0)
    prepared = prepare(model, user("Write a long story"))
    assert prepared.sampling.max_tokens == 8192 - len(prepared.token_ids)
    assert complete(served(small_files(generation_config=config | {"do_sample": False}))).sampling.temperature == 0


@pytest.mark.parametrize("kind", KINDS)
def test_bad_words_are_banned_with_and_without_a_space(kind):
    model = small(kind)
    for word in ("Paris", " Paris"):
        runs = [list(run.token_ids) for run in complete(model, bad_words=[word]).reply().submit(0).sampling.bad_words]
        assert ids_of(model, "Paris") in runs and ids_of(model, " Paris") in runs


def test_names(model):
    assert [model.prepare(pb.GenerateRequest(model=name, prompt="a"), 0).model for name in ("", "alias", "lora")] == [
        "m",
        "m",
        "lora",
    ]
    with pytest.raises(RequestError, match="m, alias, lora") as caught:
        model.prepare(pb.GenerateRequest(model="other", prompt="a"), 0)
    assert caught.value.code == ErrorCode.NOT_FOUND


def test_the_edges_of_the_context(model):
    def run(count, **sampling):
        return model.prepare(pb.GenerateRequest(token_ids={"ids": [5] * count}, sampling=sampling), 0)

    assert run(8191).sampling.max_tokens == run(8191, max_tokens=1).sampling.max_tokens == 1
    assert run(8192, echo=True, max_tokens=0).sampling.max_tokens == 0
    for count, words in [(0, "empty"), (8192, "no room"), (8193, "8193 tokens")]:
        with pytest.raises(RequestError, match=words):
            run(count)
    with pytest.raises(RequestError, match="token id -1"):
        model.prepare(pb.GenerateRequest(token_ids={"ids": [-1]}), 0)


@pytest.mark.parametrize("kind", KINDS)
def test_an_oversized_prompt_is_refused_after_a_small_part_is_tokenized(kind):
    model = small(kind)
    for attempt in (lambda text: complete(model, text), lambda text: prepare(model, user(text))):
        with pytest.raises(RequestError, match="more than") as caught:
            attempt("x <y " * 10**6)
        assert int(caught.value.message.split("more than ")[1].split()[0]) < 30_000
    # Many characters to a token: it is counted in slices, and it fits.
    assert len(complete(model, " capital" * 8190).token_ids) == 8191


@pytest.mark.parametrize("kind", KINDS)
def test_tokenize_and_detokenize(kind):
    model = small(kind)
    ids = model.tokenize(pb.TokenizeRequest(prompt="Hello 你<|close|>")).token_ids
    assert model.tokenize(pb.TokenizeRequest(prompt="Hello 你<|close|>", add_special_tokens=False)).token_ids == ids[1:]
    assert model.detokenize(pb.DetokenizeRequest(token_ids=ids[1:])).text == "Hello 你<|close|>"
    assert model.detokenize(pb.DetokenizeRequest(token_ids=ids, skip_special_tokens=True)).text == "Hello 你"
    assert model.tokenize(pb.TokenizeRequest(chat=chat(user("Hi")))).token_ids == prepare(model, user("Hi")).token_ids
    assert len(model.tokenize(pb.TokenizeRequest(prompt="x" * 20_000)).token_ids) > 8192
    with pytest.raises(RequestError, match="token id 99999"):
        model.detokenize(pb.DetokenizeRequest(token_ids=[99999]))


def test_embeddings(model):
    request = pb.EmbedRequest(model="lora", inputs=[{"text": "Hello"}, {"token_ids": {"ids": [4, 5, 6]}}], dimensions=2)
    submits = model.prepare_pooling(request, Notes())
    assert [list(each.prompt_token_ids) for each in submits] == [complete(model, "Hello").token_ids, [4, 5, 6]]
    assert all(each.embed and each.adapter == "lora" for each in submits)
    response = model.finish_pooling(request, submits, [[3, 4, 9, 9], [0, 0, 1, 1]])
    assert [list(each.values) for each in response.embeddings] == [pytest.approx([0.6, 0.8]), [0, 0]]
    assert (response.model, response.usage.total_tokens) == ("lora", 5)
    for bad in ({}, {"inputs": [{"text": ""}]}, {"inputs": [{"text": "a"}], "dimensions": 5}):
        with pytest.raises(RequestError):
            model.prepare_pooling(pb.EmbedRequest(**bad), Notes())


@pytest.mark.parametrize("template", ["tagged", "strict", "brackets"])
def test_any_chat_gives_a_prompt_or_a_named_error(template):
    model, rng, served_count = small("sentencepiece", template), random.Random(4), 0
    texts = ["", " ", "Hi", "<|close|>", "<", "s>", "\0", "{}", '{"a": 1e999}', '{"a": "\\ud800"}', "[]", "你", None]
    schemas = [{}, {"type": []}, {"properties": 1, "required": 2}, {"properties": {}, "required": [[]]}, None]
    tools = [
        json.dumps(WEATHER),
        "{}",
        '{"function": []}',
        *(json.dumps({"name": "f", "parameters": each}) for each in schemas),
    ]

    def maybe(values, chance=0.15):
        return rng.choice(values) if rng.random() < chance else None

    for _ in range(600):
        messages = [
            pb.Message(
                role=maybe(["system", "developer", "tool", "user"], 0.3) or ["user", "assistant"][at % 2],
                content=rng.choice(texts),
                name=maybe(texts),
                reasoning_content=maybe(texts),
                tool_calls=maybe([[{"name": "f", "id": rng.choice(texts), "arguments": rng.choice(texts)}]]),
            )
            for at in range(rng.randrange(1, 4))
        ]
        request = pb.Chat(
            messages=messages,
            tools=maybe([[each] for each in tools], 0.4),
            tool_choice={"mode": maybe(range(5), 0.3), "name": maybe(["f", "wx"])},
            continue_final_message=maybe([True]),
            chat_template_kwargs=maybe([*texts, '{"bos_token": []}', '{"thinking": {"<": ["<s>"]}}']),
        )
        try:
            served_count += bool(model.prepare(pb.GenerateRequest(chat=request), 0).render().SerializeToString())
        except RequestError as error:
            assert error.field
    assert served_count > 50


def test_a_bias_on_the_padding_of_the_vocabulary_is_left_out_and_told():
    info = engine_pb2.EngineInfo(model="m", max_model_len=99, vocab_size=200, padded_vocab_size=256)
    model = ServedModel(small_files("byte-level", "tagged"), info, PromptOptions())
    prepared = model.prepare(pb.GenerateRequest(token_ids={"ids": [5]}, sampling={"logit_bias": {7: 1, 255: 1}}), 0)
    assert dict(prepared.submit.sampling.logit_bias) == {7: 1}
    assert [note.field for note in prepared.notes] == ["logit_bias"]
    with pytest.raises(RequestError, match="token id 256"):
        complete(model, logit_bias={256: 1})
