"""Turns a user's JSON Schema into one that a grammar can enforce, and a check for whatever is left.

`reader` brings any draft to one form. `branches` expands the keywords that combine subschemas, `merging` intersects
what is left into shapes, `writer` writes those as a simple schema, and `lark` makes rules of that.

The result never forbids a value that the user's schema allows. Where it allows more, it has a note that says so.
"""

import functools
from dataclasses import dataclass
from typing import Any

from tokenwire._common.notes import NoteKind, Notes
from tokenwire.errors import RequestError
from tokenwire_frontend.prompt import limits
from tokenwire_frontend.prompt.schema.lark import SPACING, json_rules
from tokenwire_frontend.prompt.schema.merging import ShapeBuilder
from tokenwire_frontend.prompt.schema.reader import SchemaReader
from tokenwire_frontend.prompt.schema.report import TOO_COMPLEX, SchemaError, SchemaReport, child_path
from tokenwire_frontend.prompt.schema.writer import SchemaWriter

__all__ = ["SPACING", "CompiledSchema", "SchemaCompiler", "json_rules"]

# Work is limited in proportion to the schema's size, because its size decides which thread does the work.
_SPARE_STEPS = 10_000
_STEPS_PER_CHAR = 3
_MAX_CACHED_CHARS = 32 << 10
_SPACING_OPTIONS = {
    **dict.fromkeys(("item_separator", "key_separator", "whitespace_pattern", "json_allowed_escapes"), str),
    **dict.fromkeys(("whitespace_flexible", "json_allow_general_unicode_escapes"), bool),
}


@dataclass(frozen=True)
class CompiledSchema:
    """Requests with the same schema share one of these, so nothing in it may be changed."""

    enforced: dict[str, Any]
    """For `json_rules`."""
    is_plain: bool
    """llguidance enforces all of `enforced` by itself."""
    check: str | None
    """The user's whole schema in draft 2020-12, if the finished output must be checked against it."""
    notes: tuple[tuple[NoteKind, str], ...]
    steps: int


class SchemaCompiler:
    """Compiles the schemas of one request, which share one allowance of work."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._spare_steps = _SPARE_STEPS

    def compile(self, text: str, field: str, title: str, *, as_json: bool = True) -> CompiledSchema:
        """`text` is the schema as JSON. `title` is what notes and errors call it.

        Without `as_json`, the output is in a tool format's own notation.
        """
        try:
            compiled = (_compile_cached if len(text) <= _MAX_CACHED_CHARS else _compile)(text, field, as_json)
            self._spare_steps += _STEPS_PER_CHAR * len(text) - compiled.steps
            if self._spare_steps < 0:
                raise SchemaError("#", TOO_COMPLEX)
        except SchemaError as error:
            raise RequestError(f"in {title}, {error}", field=field) from None
        for kind, message in compiled.notes:
            self._notes.add(kind, field, f"in {title}, {message}")
        return compiled


def _compile(text: str, field: str, as_json: bool) -> CompiledSchema:
    schema = {} if text.strip() == "true" else limits.read_object(text, field)
    report = SchemaReport(_SPARE_STEPS + _STEPS_PER_CHAR * len(text))
    reader, writer = SchemaReader(report), SchemaWriter(report, as_json=as_json)
    root = reader.read(schema, text)
    enforced = writer.write(ShapeBuilder(report).build(root))
    if spacing := _spacing(schema.get(SPACING), report):
        enforced[SPACING] = spacing
    check = reader.as_json(root) if report.needs_check or not as_json else None
    return CompiledSchema(enforced, not writer.has_exact, check, tuple(report.notes), report.steps - report.steps_left)


_compile_cached = functools.lru_cache(128)(_compile)


def _spacing(options: Any, report: SchemaReport) -> dict[str, Any]:
    """llguidance's options for layout are passed on. Those that would make it drop keywords untold are not."""
    if options is None:
        return {}
    if not isinstance(options, dict):
        raise SchemaError(f"#/{SPACING}", "must be an object")
    kept = {key: value for key, value in options.items() if type(value) is _SPACING_OPTIONS.get(key)}
    for key, value in options.items():
        if key not in kept and value is not None and value is not False:
            why = "every keyword is enforced or checked" if key in ("lenient", "coerce_one_of") else "it is not known"
            report.adapted(child_path(f"#/{SPACING}", key), f"was left out, since {why}")
    return kept
