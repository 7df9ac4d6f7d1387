"""The sampling fields that every generating route shares, read into `pb.Sampling`."""

import re
from typing import Any

from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.fields import (
    BOOL,
    IDS,
    INT32,
    INT64,
    NUMBER,
    OBJECT,
    TEXT,
    TEXTS,
    Fields,
    Kind,
    checked,
    json_text,
    shown,
)

# Fields with the same name and meaning in JSON and in the protobuf.
_PLAIN = {
    **dict.fromkeys(("max_tokens", "min_tokens", "top_k", "n", "prompt_logprobs"), INT32),
    **dict.fromkeys(("temperature", "top_p", "min_p"), NUMBER),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), NUMBER),
    **dict.fromkeys(("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"), BOOL),
    **dict.fromkeys(("echo", "return_token_ids"), BOOL),
    "seed": INT64,
    "stop_token_ids": IDS,
    "bad_words": TEXTS,
}
# Features of vLLM that clients send by habit, with the value that switches each off.
_OFF = {
    "use_beam_search": False,
    "length_penalty": 1,
    "early_stopping": False,
    "return_tokens_as_token_ids": False,
    "spaces_between_special_tokens": True,
}
_STOP = Kind(str | list[str], "a string or a list of strings")
_SCHEMA = Kind(dict | bool | str, "a JSON schema, or its text")
_FORMS = {"json": _SCHEMA, "regex": TEXT, "choice": TEXTS, "grammar": TEXT}


def read_sampling(fields: Fields, names: dict[str, str]) -> pb.Sampling:
    """Leaves `logprobs` to the caller. `names` learns what the request called a field, where that differs."""
    sampling = pb.Sampling(**{key: fields.take(key, kind) for key, kind in _PLAIN.items() if key in fields})
    if (limit := fields.take("max_completion_tokens", INT32)) is not None:
        sampling.max_tokens = limit  # it supersedes max_tokens, and some clients send both
        names["max_tokens"] = "max_completion_tokens"
    if stop := fields.take("stop", _STOP):
        sampling.stop.extend([stop] if isinstance(stop, str) else stop)
    for key, bias in (fields.take("logit_bias", OBJECT) or {}).items():
        if not re.fullmatch(r"-?[0-9]{1,9}", key):
            fields.refuse("logit_bias", f"must have token ids as its keys; got {shown(key)}")
        if bias is not None:
            sampling.logit_bias[int(key)] = checked(bias, NUMBER, fields.path("logit_bias"))
    processors = Kind(dict[str, dict[str, Any] | None], 'an object such as {"ClassName": {"argument": 1}}')
    for name, arguments in (fields.take("logits_processors", processors) or {}).items():
        if arguments is not None:
            sampling.logits_processors[name] = json_text(arguments, fields.path("logits_processors"))
    if fields.take("best_of", INT32) not in (None, 1, sampling.n):
        fields.refuse("best_of", "is not supported; leave it out, or ask for n choices with logprobs and pick one")
    fields.only_defaults(_OFF)

    forms = _read_forms(fields)
    if len(forms) > 1:
        raise RequestError(f"{' and '.join(forms)} each set the answer's form; keep one", field=list(forms)[1])
    for name, form in forms.items():
        sampling.structured_outputs.CopyFrom(form)
        names["structured_outputs"] = name
    return sampling


def _read_forms(fields: Fields) -> dict[str, pb.StructuredOutputs]:
    """Every constraint that the request states, by the field that states it."""
    forms = {}
    if "response_format" in fields:
        response_format = fields.child("response_format")
        kind = response_format.one_of("type", "text", "json_object", "json_schema")
        if kind is None:
            response_format.refuse("type", 'is required: "text", "json_object" or "json_schema"')
        elif kind == "json_object":
            forms[fields.path("response_format")] = pb.StructuredOutputs(json_object=True)
        elif kind == "json_schema":
            wrapper = response_format.child("json_schema")
            forms[fields.path("response_format")] = _read_form(wrapper, "schema", "json")
            wrapper.skip("name", "description", "strict")  # a schema is always enforced
            wrapper.finish()
        response_format.finish()
    structured = fields.child("structured_outputs")
    if structured.take("json_object", BOOL):
        forms[structured.path("json_object")] = pb.StructuredOutputs(json_object=True)
    for form in _FORMS:
        for holder, key in ((structured, form), (fields, f"guided_{form}")):
            if key in holder:
                forms[holder.path(key)] = _read_form(holder, key, form)
    structured.finish()
    return forms


def _read_form(holder: Fields, key: str, form: str) -> pb.StructuredOutputs:
    value = holder.need(key, _FORMS[form])
    if value == []:
        holder.refuse(key, "must hold at least one string")
    if form == "json" and not isinstance(value, str):
        value = json_text(value, holder.path(key))
    return pb.StructuredOutputs(**{form: value})
