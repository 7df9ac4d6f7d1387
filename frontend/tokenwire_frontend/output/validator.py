"""The process that checks finished outputs against their schemas. `core/validator_pool.py` starts it.

A user's regex or schema can take any amount of time and memory, and no thread can be stopped, so this is a process
with limits on both. It reads `[schema, output]` as one line of JSON, and answers each with one line: a Verdict.
"""

import functools
import json
import math
import resource
import signal
import sys
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from tokenwire._common.children import read_settings
from tokenwire_frontend.output.schema_check import Verdict
from tokenwire_frontend.prompt.schema.formats import STRING_FORMATS, format_pattern

_MAX_MEMORY = 1 << 30
_MAX_MESSAGE_CHARS = 200


class _OutOfTime(BaseException):
    pass


def find_fault(schema: str, output: str) -> str | None:
    """Why `output` does not fit a `CompiledSchema.check`, or None if it does."""
    try:
        value, _ = json.JSONDecoder().raw_decode(output.lstrip())  # a stop token's text may follow
    except ValueError:
        return "it is not complete JSON"
    if (error := best_match(_validator(schema).iter_errors(value))) is None:
        return None
    rule = f" ({error.schema['$comment']}/{error.validator})" if isinstance(error.schema, dict) else ""
    message = "it does not match the pattern" if error.validator == "pattern" else error.message
    return f"at {error.json_path[:_MAX_MESSAGE_CHARS]}, {message[-_MAX_MESSAGE_CHARS:]}{rule}"


# jsonschema's own keywords use `re`, which lacks JavaScript's \p{...} and its look-behinds of varying length.
def _pattern(validator: Any, pattern: str, value: Any, _: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not regex.search(pattern, value):
        yield ValidationError("")


def _pattern_properties(validator: Any, patterns: dict[str, Any], value: Any, _: Any) -> Iterator[ValidationError]:
    for name in value if isinstance(value, dict) else ():
        for pattern, schema in patterns.items():
            if regex.search(pattern, name):
                yield from validator.descend(value[name], schema, path=name)


def _additional_properties(validator: Any, schema: Any, value: Any, parent: Any) -> Iterator[ValidationError]:
    listed, patterns = parent.get("properties", ()), parent.get("patternProperties", ())
    for name in value if isinstance(value, dict) else ():
        if name not in listed and not any(regex.search(pattern, name) for pattern in patterns):
            yield from validator.descend(value[name], schema, path=name)


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[ValidationError]:
    """In decimal: as doubles, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and (abs(value) == math.inf or Fraction(repr(value)) % Fraction(repr(step))):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _has_format(name: str, value: object) -> bool:
    return not isinstance(value, str) or regex.search(format_pattern(name).python, value) is not None


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
    },
)


@functools.lru_cache(16)
def _validator(schema: str) -> Any:
    formats = FormatChecker(())
    for name in STRING_FORMATS:
        formats.checks(name)(functools.partial(_has_format, name))
    return _Validator(json.loads(schema), registry=Registry(), format_checker=formats)  # this registry fetches nothing


def _judge(schema: str, output: str, seconds: float) -> Verdict:
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, so that a busy machine fails no check
            return Verdict(find_fault(schema, output))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _OutOfTime:
        return Verdict(f"checking it took more than {seconds:g} s", out_of_time=True)
    except Exception as error:
        return Verdict(f"checking it failed with {type(error).__name__}")


def _interrupt(*_: object) -> None:
    raise _OutOfTime


def main() -> None:
    seconds = read_settings()["seconds"]
    signal.signal(signal.SIGPROF, _interrupt)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # answering a parent that is gone ends this process silently
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    for line in sys.stdin.buffer:
        schema, output = json.loads(line)
        print(json.dumps(_judge(schema, output, seconds)), flush=True)


if __name__ == "__main__":
    main()
