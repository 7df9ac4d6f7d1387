"""The sampling fields that every generating route shares, translated to `pb.Sampling`."""

import re

from tokenwire._common.json_reader import JsonReader, json_text, refuse, shown
from tokenwire._common.notes import NoteKind
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai.bodies import ChatCompletionBody, GenerationFields, ResponseFormat, Schema

# Fields with the same name and meaning in JSON and in the protobuf.
_PLAIN = (
    *("min_tokens", "n", "seed", "temperature", "top_p", "min_p", "stop_token_ids", "prompt_logprobs"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos", "include_stop_str_in_output"),
    *("skip_special_tokens", "echo", "include_reasoning", "return_token_ids", "return_prompt_text"),
    *("allowed_token_ids", "logprob_token_ids", "use_beam_search", "length_penalty"),
)
_TOKEN_ID = re.compile(r"-?[0-9]{1,9}")
_BAN = -100.0


def to_sampling(reader: JsonReader, fields: GenerationFields, names: dict[str, str]) -> pb.Sampling:
    """Where the request has another name for a protobuf field, this adds it to `names`."""
    limit = fields.max_tokens
    if fields.max_completion_tokens is not None:
        limit = fields.max_completion_tokens  # it supersedes max_tokens, and some clients send both
        names["max_tokens"] = "max_completion_tokens"
    sampling = pb.Sampling(
        **{name: getattr(fields, name) for name in _PLAIN},
        max_tokens=as_int32(limit),
        top_k=as_int32(fields.top_k),
        stop=_strings(fields.stop),
        bad_words=_strings(fields.bad_words),
        logprobs=_logprobs(reader, fields, names),
        logit_bias=_logit_bias(fields),
        structured_outputs=_answer_form(fields, names),
    )
    for name, arguments in dict(fields.logits_processors).items():
        if arguments is not None:
            sampling.logits_processors[name] = json_text(arguments, "logits_processors")
    if not fields.do_sample:
        sampling.temperature = 0
    if fields.seed == -1:
        sampling.ClearField("seed")
        reader.notes.add(NoteKind.ADAPTED_VALUE, "seed", "seed is -1, so a random seed was chosen")
    if fields.stream and fields.stream_options.continuous_usage_stats:
        sampling.continuous_usage_stats = True
    if (fields.best_of or 0) > (fields.n or 1):
        reader.leave_out("best_of", "n choices are sampled, and all are returned")
    return sampling


def as_int32(limit: int | None) -> int | None:
    return None if limit is None else min(limit, 2**31 - 1)


def _strings(given: str | list[str] | list[str | None]) -> list[str]:
    """Clients that have nothing to put in the list send "", [""] or [null]."""
    return [each for each in ([given] if isinstance(given, str) else given) if each]


def _logprobs(reader: JsonReader, fields: GenerationFields, names: dict[str, str]) -> int | None:
    """A chat sends `logprobs: true` with `top_logprobs`, and a completion a number. Both routes take both."""
    asked, top = fields.logprobs, fields.top_logprobs
    if asked is False or (asked == 0 and isinstance(fields, ChatCompletionBody)):
        if top:
            reader.leave_out("top_logprobs", "logprobs is off")
        return None
    if top:
        names["logprobs"] = "top_logprobs"
        return top
    return 0 if asked is True else asked


def _logit_bias(fields: GenerationFields) -> dict[int, float]:
    """llama.cpp also takes a list of pairs, and `false` to ban a token."""
    given = fields.logit_bias
    if isinstance(given, dict) and (wrong := [key for key in given if not _TOKEN_ID.fullmatch(key)]):
        refuse("logit_bias", f"must have token ids as its keys; got {', '.join(map(shown, wrong[:3]))}")
    pairs = given.items() if isinstance(given, dict) else given
    return {int(token): _BAN if bias is False else bias for token, bias in pairs if bias is not None}


def _answer_form(fields: GenerationFields, names: dict[str, str]) -> pb.StructuredOutputs | None:
    """The one constraint that the request states, however many fields it uses to state it."""
    structured = fields.structured_outputs
    stated = {
        "response_format": _response_format(fields.response_format),
        "structured_outputs.json_object": pb.StructuredOutputs(json_object=True) if structured.json_object else None,
        "grammar": _form("grammar", "grammar", fields.grammar or None),
    }
    for kind in ("json", "regex", "choice", "grammar"):
        field, guided = f"structured_outputs.{kind}", getattr(fields, f"guided_{kind}")
        stated[field] = _form(field, kind, getattr(structured, kind))
        stated[f"guided_{kind}"] = _form(f"guided_{kind}", kind, None if guided == "" else guided)
    forms = {field: form for field, form in stated.items() if form is not None}
    if any(form.json for form in forms.values()):
        forms = {field: form for field, form in forms.items() if not form.json_object}  # the schema says more
    if not forms:
        return None
    (first, form), *rest = forms.items()
    for field, other in rest:
        if other != form:
            raise RequestError(f"{first} and {field} each set the answer's form; keep one", field=field)
    names["structured_outputs"] = first
    return form


def _response_format(given: ResponseFormat | None) -> pb.StructuredOutputs | None:
    if given is None or given.type == "text":
        return None
    schema = given.json_schema.schema if given.json_schema and given.schema is None else given.schema
    if schema is None and (given.type == "json_schema" or given.json_schema):
        refuse("response_format.json_schema.schema", "is required: a JSON schema")
    if schema is None and given.type:
        return pb.StructuredOutputs(json_object=True)
    return _form("response_format", "json", schema)


def _form(field: str, kind: str, value: Schema | list[str] | None) -> pb.StructuredOutputs | None:
    if value is None:
        return None
    if value == []:
        refuse(field, "must hold at least one string")
    if kind == "json" and not isinstance(value, str):
        value = json_text(value, field)
    return pb.StructuredOutputs(**{kind: value})  # type: ignore[arg-type]
