"""One schema object, in the keywords of draft 2020-12."""

from collections.abc import Iterable, Mapping
from typing import Any

KINDS = ("null", "boolean", "integer", "fraction", "string", "array", "object")
"""Every value is of exactly one kind. The type "number" is two of them."""


class Subschema:
    """In `keywords`, schemas are Subschemas, `$ref` is its target, `const` is an `enum`, and `type` is a list."""

    __slots__ = ("keywords", "path")

    def __init__(self, path: str, **keywords: Any) -> None:
        self.path = path
        self.keywords = keywords

    @classmethod
    def never(cls, path: str) -> "Subschema":
        return cls(path, enum=[])

    @property
    def kinds(self) -> set[str]:
        types = set(self.keywords.get("type", KINDS))
        return types - {"number"} | {"integer", "fraction"} if "number" in types else types

    def conjoin(self, other: "Subschema") -> "Subschema":
        """Makes `other` apply to the same value as this, and returns it."""
        self.keywords.setdefault("allOf", []).append(other)
        return other

    def as_json(self, names: Mapping["Subschema", str]) -> dict[str, Any] | bool:
        """For `json.dumps`. `names` are the keys in $defs of the subschemas that references point to."""
        if self.keywords.get("enum") == []:
            return False
        out = {**self.keywords, "$comment": self.path}
        if "$ref" in out:
            out["$ref"] = f"#/$defs/{names[out['$ref']]}"
        if "pattern" in out:
            out["pattern"] = out["pattern"].python
        if patterns := out.get("patternProperties"):
            # Two patterns may be written alike once translated, so a comment keeps them apart.
            out["patternProperties"] = {f"{key.python}(?#{n})": each for n, (key, each) in enumerate(patterns.items())}
        return out


def values_of(subschemas: Iterable[Subschema], keyword: str) -> list[Any]:
    return [each.keywords[keyword] for each in subschemas if keyword in each.keywords]


def kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    return {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array"}.get(
        type(value), "object"
    )
