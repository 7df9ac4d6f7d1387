"""Reads a schema of any draft, or of OpenAPI, as subschemas of draft 2020-12 with their references resolved.

A keyword counts whichever draft the schema declares, since generators mix them. Nothing is ever fetched.
"""

import contextlib
import json
import re
from collections import deque
from typing import TYPE_CHECKING, Any

from referencing import Specification
from referencing.jsonschema import DRAFT202012, lookup_recursive_ref, specification_with

from tokenwire_frontend.prompt.schema.formats import INTEGER_FORMATS, STRING_FORMATS
from tokenwire_frontend.prompt.schema.patterns import SchemaPattern, read_pattern
from tokenwire_frontend.prompt.schema.report import SchemaError, SchemaReport, child_path
from tokenwire_frontend.prompt.schema.subschema import Subschema

if TYPE_CHECKING:
    from referencing._core import Resolver

_ONE_SCHEMA = {"not", "if", "then", "else", "contains", "propertyNames", "additionalProperties"}
_ONE_SCHEMA |= {"items", "unevaluatedItems", "unevaluatedProperties"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
# These say nothing about which values are valid, or were dealt with beside another keyword.
_ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "$comment", "$defs"),
    *("definitions", "components", "title", "description", "default", "examples", "example", "deprecated"),
    *("readOnly", "writeOnly", "contentMediaType", "contentEncoding", "contentSchema", "externalDocs", "xml"),
    *("markdownDescription", "enumNames", "enumDescriptions", "errorMessage", "nullable", "additionalItems"),
}
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_PYTHON_TYPES = {"none": "null", "bool": "boolean", "int": "integer", "float": "number", "str": "string"}
_PYTHON_TYPES |= {"list": "array", "tuple": "array", "dict": "object"}
_IDENTIFIER = re.compile(r'"(?:\$id|\$anchor|\$dynamicAnchor|\$recursiveAnchor)"\s*:\s*["t]|"id"\s*:\s*"')


class SchemaReader:
    def __init__(self, report: SchemaReport) -> None:
        self._report = report
        self._targets: dict[tuple[Any, ...], Subschema] = {}
        self._unread: deque[tuple[Subschema, Any, Resolver[Any]]] = deque()
        self._patterns: dict[str, SchemaPattern] = {}
        self._specification: Specification[Any] = Specification.OPAQUE
        self._dynamic = False

    def read(self, schema: dict[str, Any], text: str) -> Subschema:
        """`text` is `schema` as JSON."""
        # This import reads the drafts' own schemas from disk. They are all that a reference can reach outside.
        from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]

        if _IDENTIFIER.search(text):
            self._specification = specification_with(str(schema.get("$schema")), default=DRAFT202012)
        self._dynamic = "$dynamicRef" in text or "$recursiveRef" in text
        resource = self._specification.create_resource(schema)
        if not isinstance(schema.get("$id", schema.get("id", "")), str):
            resource = Specification.OPAQUE.create_resource(schema)
        registry = REGISTRY.with_resource(base := resource.id() or "", resource)
        with contextlib.suppress(Exception):  # a malformed part is refused by its path, once it is read
            registry = registry.crawl()  # or else each reference to an anchor would search the whole schema
        root = self._target(schema, "#", registry.resolver(base))
        while self._unread:
            self._fill(*self._unread.popleft())
        return root

    def as_json(self, root: Subschema) -> str:
        """What was read, as one document of draft 2020-12."""
        names = {target: str(index) for index, target in enumerate(self._targets.values())}
        document = {"$ref": f"#/$defs/{names[root]}", "$defs": {name: target for target, name in names.items()}}
        return json.dumps(document, default=lambda subschema: subschema.as_json(names))

    def _target(self, schema: Any, path: str, resolver: "Resolver[Any]") -> Subschema:
        # What a dynamic reference means depends on the resources that were entered on the way to it.
        scope = [uri for uri, _ in resolver.dynamic_scope()] if self._dynamic else []
        key = (id(schema), *dict.fromkeys(reversed(scope)))
        if key not in self._targets:
            self._targets[key] = Subschema(path)
            self._unread.append((self._targets[key], schema, resolver))
        return self._targets[key]

    def _child(self, schema: Any, path: str, resolver: "Resolver[Any]") -> Subschema:
        if isinstance(schema, dict) and isinstance(schema.get("$id", schema.get("id")), str):
            try:
                resolver = resolver.in_subresource(self._specification.create_resource(schema))
            except ValueError:
                raise SchemaError(path, "has an id that is not a URI") from None
        return self._fill(Subschema(path), schema, resolver)

    def _fill(self, node: Subschema, schema: Any, resolver: "Resolver[Any]") -> Subschema:
        if isinstance(schema, bool):
            node.keywords = {} if schema else {"enum": []}
            return node
        if not isinstance(schema, dict):
            raise SchemaError(node.path, "must be a schema: an object, true or false")
        self._report.spend(1 + len(schema), node.path)
        inner = node
        if schema.get("nullable") is True:
            inner = Subschema(node.path)
            node.keywords["anyOf"] = [inner, Subschema(node.path, type=["null"])]
        for keyword, value in schema.items():
            if keyword not in _ANNOTATIONS and (value is not None or keyword == "const"):
                self._read_keyword(inner, keyword, value, schema, resolver)
        return node

    def _read_keyword(
        self, node: Subschema, keyword: str, value: Any, schema: dict[str, Any], resolver: "Resolver[Any]"
    ) -> None:
        path, out = child_path(node.path, keyword), node.keywords
        if keyword == "items" and isinstance(value, list):
            out["prefixItems"] = self._children(value, path, resolver)
            if (rest := schema.get("additionalItems")) is not None:
                out["items"] = self._child(rest, child_path(node.path, "additionalItems"), resolver)
        elif keyword in _ONE_SCHEMA:
            out[keyword] = self._child(value, path, resolver)
        elif keyword in _SCHEMA_LISTS:
            out.setdefault(keyword, []).extend(self._children(value, path, resolver))
        elif keyword in _REFERENCES:
            reference = Subschema(path, **{"$ref": self._follow(keyword, value, path, resolver)})
            out.setdefault("allOf", []).append(reference)
        elif keyword in ("properties", "patternProperties"):
            out[keyword] = self._properties(node, keyword, _expect(value, dict, path, "an object"), resolver)
        elif keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in _expect(value, dict, path, "an object").items():
                needs = {"required": needs} if isinstance(needs, list) else needs
                dependent = Subschema(path, dependentSchemas={name: self._child(needs, path, resolver)})
                node.conjoin(dependent)
        else:
            self._read_assertion(node, keyword, value, schema, path)

    def _read_assertion(self, node: Subschema, keyword: str, value: Any, schema: dict[str, Any], path: str) -> None:
        out = node.keywords
        if keyword == "type":
            out["type"] = [self._type(name, path) for name in (value if isinstance(value, list) else [value])]
        elif keyword == "enum":
            out["enum"] = _expect(value, list, path, "a list")
        elif keyword == "const":
            (node.conjoin(Subschema(node.path)) if "enum" in schema else node).keywords["enum"] = [value]
        elif keyword == "required" and not isinstance(value, bool):
            names = _expect(value, list, path, "a list of names")
            out.setdefault("required", []).extend(_expect(name, str, path, "a list of names") for name in names)
        elif keyword in _COUNTS:
            if _number(value, path) < 0 or value != int(value):
                raise SchemaError(path, "must be a whole number, 0 or more")
            out[keyword] = int(value)
        elif keyword in _BOUNDS:
            _read_bound(out, keyword, value, schema, path)
        elif keyword == "multipleOf":
            if _number(value, path) <= 0:
                raise SchemaError(path, "must be above 0")
            out[keyword] = value
        elif keyword == "uniqueItems":
            if _expect(value, bool, path, "true or false"):
                out[keyword] = True
        elif keyword == "pattern":
            out[keyword] = self._pattern(value, path)
        elif keyword == "format":
            self._read_format(node, _expect(value, str, path, "a string"), path)
        elif keyword == "discriminator":
            if isinstance(tag := value.get("propertyName") if isinstance(value, dict) else value, str):
                out[keyword] = tag
        elif keyword != "required" and not keyword.startswith("x-"):
            self._report.adapted(path, "is no keyword of JSON Schema, and was left out")

    def _children(self, schemas: Any, path: str, resolver: "Resolver[Any]") -> list[Subschema]:
        schemas = _expect(schemas, list, path, "a list of schemas")
        return [self._child(schema, child_path(path, index), resolver) for index, schema in enumerate(schemas)]

    def _properties(
        self, node: Subschema, keyword: str, schemas: dict[str, Any], resolver: "Resolver[Any]"
    ) -> dict[Any, Subschema]:
        children = {}
        for name, schema in schemas.items():
            path = child_path(child_path(node.path, keyword), name)
            key = name if keyword == "properties" else self._pattern(name, path)
            children[key] = self._child(schema, path, resolver)
            if keyword == "properties" and isinstance(schema, dict) and schema.get("required") is True:
                node.keywords.setdefault("required", []).append(name)  # draft 3's way, which people still write
        return children

    def _follow(self, keyword: str, reference: Any, path: str, resolver: "Resolver[Any]") -> Subschema:
        _expect(reference, str, path, "a string")
        self._report.spend(4, path)
        try:
            found = lookup_recursive_ref(resolver) if keyword == "$recursiveRef" else resolver.lookup(reference)
        except Exception:  # searching a malformed schema for anchors raises errors of many kinds
            fetching = "" if reference.startswith("#") else ". Other documents are never fetched: put it in $defs"
            raise SchemaError(path, f"points to {reference[:100]!r}, which is not in the schema{fetching}") from None
        return self._target(found.contents, reference[-100:], found.resolver)

    def _type(self, name: Any, path: str) -> str:
        if name in _TYPES:
            return str(name)
        meant = _PYTHON_TYPES.get(lower := str(name).lower(), lower)
        if meant not in _TYPES:
            raise SchemaError(path, f"must be one of {', '.join(_TYPES)}, not {json.dumps(name)[:40]}")
        self._report.adapted(path, f"is {json.dumps(name)}, which was read as {json.dumps(meant)}")
        return meant

    def _pattern(self, source: Any, path: str) -> SchemaPattern:
        if _expect(source, str, path, "a string") not in self._patterns:
            self._report.spend(len(source), path)
            try:
                self._patterns[source] = read_pattern(source)
            except ValueError as error:
                raise SchemaError(path, f"is not a valid regular expression: {error}") from None
        return self._patterns[source]

    def _read_format(self, node: Subschema, name: str, path: str) -> None:
        if name in STRING_FORMATS:
            node.keywords["format"] = name
        elif name in INTEGER_FORMATS:
            low, high = INTEGER_FORMATS[name]
            node.conjoin(Subschema(node.path, minimum=low, maximum=high))
        elif name not in ("float", "double", "password", "binary"):  # OpenAPI's, which allow every value
            self._report.adapted(path, f"is {name[:40]!r}, which is not a known format, and was left out")


def _read_bound(out: dict[str, Any], keyword: str, value: Any, schema: dict[str, Any], path: str) -> None:
    """In draft 4 and OpenAPI 3.0, `exclusiveMinimum` is a flag on `minimum`."""
    if keyword.startswith("exclusive"):
        if not isinstance(value, bool):
            out[keyword] = _number(value, path)
    else:
        exclusive = f"exclusive{keyword.title()}"
        out[exclusive if schema.get(exclusive) is True else keyword] = _number(value, path)


def _number(value: Any, path: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) >= 10**400:
        raise SchemaError(path, "must be a number of at most 400 digits")
    return value


def _expect(value: Any, kind: type, path: str, words: str) -> Any:
    if not isinstance(value, kind):
        raise SchemaError(path, f"must be {words}")
    return value
