"""The flags that set what a request leaves out."""

import dataclasses
import json

import pytest

from tests.support.text import served, small_files
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb

MODEL_CONFIG = {"do_sample": False, "top_k": 20, "top_p": 0.5}


def model(**options):
    return served(dataclasses.replace(small_files("byte-level", "tagged"), generation_config=MODEL_CONFIG), **options)


def prepare(model, kwargs="", **sampling):
    chat = pb.Chat(messages=[{"role": "user", "content": "Hi"}], chat_template_kwargs=kwargs)
    return model.prepare(pb.GenerateRequest(chat=chat, sampling=sampling), seed=0)


def test_where_sampling_defaults_come_from(tmp_path):
    def defaults(**options):
        sampling = prepare(model(**options)).sampling
        return sampling.temperature, sampling.top_k, sampling.top_p

    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 7}))
    assert defaults() == (0, 20, 0.5)
    assert defaults(generation_config="vllm") == (1, 0, 1)
    assert defaults(generation_config=str(tmp_path)) == (1, 7, 1)
    assert defaults(override_generation_config={"temperature": 0.25}) == (0.25, 20, 0.5)
    assert "max_tokens, which is not used" in model(override_generation_config={"max_tokens": 5}).warnings[-1]


def test_max_new_tokens_from_a_flag_limits_every_reply():
    limited = model(override_generation_config={"max_new_tokens": 50})
    asked = [{}, {"max_tokens": 9}, {"max_tokens": 8191}, {"max_tokens": -1}]
    assert [prepare(limited, **each).sampling.max_tokens for each in asked] == [50, 9, 50, 50]
    assert [note.field for note in prepare(limited, max_tokens=51).notes] == ["max_tokens"]
    with pytest.raises(RequestError, match="max_new_tokens of 50"):
        prepare(limited, min_tokens=51)


def test_a_request_overrides_default_template_variables():
    template = "{{ a }}{{ b }}{% for message in messages %}{{ message.content }}{% endfor %}"
    with_defaults = model(chat_template=template, default_chat_template_kwargs={"a": 1, "b": 2})
    assert [prepare(with_defaults, kwargs).prompt for kwargs in ("", '{"b": 3}')] == ["12Hi", "13Hi"]
    assert not any("kwargs" in warning for warning in with_defaults.warnings)
    assert "sets c, which the template does not read" in model(default_chat_template_kwargs={"c": 1}).warnings[-1]


def test_an_effort_is_mapped_once_before_the_template_sees_it():
    def prompts(template, *efforts):
        template += "{% for message in messages %}{{ message.content }}{% endfor %}"
        mapped = model(chat_template=template, reasoning_effort_map={"max": "high", "high": "low", "minimal": "none"})
        return [prepare(mapped, json.dumps({"reasoning_effort": effort})).prompt for effort in efforts]

    assert prompts("{{ reasoning_effort }}", "max", "high", "medium", [1]) == ["highHi", "lowHi", "mediumHi", "[1]Hi"]
    assert prompts("{{ enable_thinking }}", "minimal", "low") == ["FalseHi", "TrueHi"]


def test_tokenizing_has_a_limit_of_its_own():
    text = "Hello world " * 9
    ids = model().tokenize(pb.TokenizeRequest(prompt=text)).token_ids
    limited = model(max_tokenize_tokens=len(ids))
    assert limited.tokenize(pb.TokenizeRequest(prompt=text)).token_ids == ids
    assert limited.detokenize(pb.DetokenizeRequest(token_ids=ids)).text.endswith(text)
    assert len(limited.prepare(pb.GenerateRequest(prompt=text * 2), seed=0).token_ids) > len(ids)
    for call, request in [
        (limited.tokenize, pb.TokenizeRequest(prompt=text + "?!")),
        (limited.tokenize, pb.TokenizeRequest(prompt=text * 10_000)),
        (limited.tokenize, pb.TokenizeRequest(chat={"messages": [{"role": "user", "content": text}]})),
        (limited.detokenize, pb.DetokenizeRequest(token_ids=[*ids, 1])),
    ]:
        with pytest.raises(RequestError, match=f"more than {len(ids)} tokens.*--max-tokenize-tokens"):
            call(request)


def test_a_max_logprobs_above_the_backends_limit_is_told():
    assert "--max-logprobs became 1024" in model(max_logprobs=151_936).warnings[-1]
    assert not any("--max-logprobs" in warning for warning in model(max_logprobs=1024).warnings)
