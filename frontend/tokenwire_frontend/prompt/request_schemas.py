"""The schemas of one request: its answer's, and those of the functions that it may call."""

import json
from collections.abc import Mapping
from typing import Any

from tokenwire._common.json_layout import JSON_WHITESPACE
from tokenwire._common.notes import Notes
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import RequestError
from tokenwire_frontend.output.schema_check import ReplySchemas, SchemaCheck
from tokenwire_frontend.prompt.schema import SPACING, SchemaCompiler, json_rules

# Calls get the spacing that templates give them. With free whitespace, a small model may write spaces without end.
_CALL_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


class RequestSchemas:
    def __init__(self, notes: Notes) -> None:
        self.to_check = ReplySchemas()
        self._compiler = SchemaCompiler(notes)

    def for_answer(self, text: str, field: str) -> engine_pb2.Constraint:
        compiled = self._compiler.compile(text, field, "the answer's schema")
        if compiled.check:
            self.to_check.answer = SchemaCheck(field, "the answer's schema", compiled.check)
        spacing = compiled.enforced.get(SPACING, {})
        whitespace = JSON_WHITESPACE if spacing.get("whitespace_flexible", True) else None
        schema = compiled.enforced | {SPACING: {"whitespace_pattern": whitespace} | spacing}
        if compiled.is_plain:
            return engine_pb2.Constraint(json_schema=json.dumps(schema))
        return engine_pb2.Constraint(grammar="\n".join(["start: answer", *json_rules("answer", schema)]))

    def for_arguments(self, function: Mapping[str, Any], *, as_json: bool) -> dict[str, Any]:
        """The schema for a tool format's grammar."""
        name, schema = function["name"], dict(function.get("parameters") or {"properties": {}})
        if str(schema.setdefault("type", "object")).lower() not in ("object", "dict"):
            raise RequestError(f'the parameters of the tool {name!r} must have type "object"', field="tools")
        # JSON Schema allows keys that are not listed, but a function cannot take them.
        listed, required = schema.get("properties"), schema.get("required", [])
        plain = schema.keys() <= _PLAIN_OBJECT_KEYS and isinstance(listed, dict) and isinstance(required, list)
        if plain and all(isinstance(key, str) and key in schema["properties"] for key in required):
            schema["additionalProperties"] = False
        title = f"the schema of the tool {name!r}"
        compiled = self._compiler.compile(json.dumps(schema), "tools", title, as_json=as_json)
        if compiled.check:
            self.to_check.calls[name] = SchemaCheck("tools", title, compiled.check)
        return compiled.enforced | {SPACING: _CALL_SPACING}
