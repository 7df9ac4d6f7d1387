"""Lark rules for the JSON that fits a schema from `writer.py`.

llguidance's `%json` does it, unless the schema has parts that it cannot enforce. Then the arrays and objects are
spelt out here, so that those parts can stand inside them.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenwire_frontend.prompt.schema.lexemes import ANY_STRING, json_literal
from tokenwire_frontend.prompt.schema.regular import quantifier
from tokenwire_frontend.prompt.schema.writer import EXACT

SPACING = "x-guidance"
"""The key of llguidance's options for whitespace and separators."""


def json_rules(name: str, schema: Mapping[str, Any]) -> list[str]:
    """Defines the rule `name`. All other rules and terminals have names that start with it."""
    text = json.dumps(schema)
    return _RuleWriter(name, schema).rules if f'"{EXACT}": {{' in text else [f"{name}: %json {text}"]


class _RuleWriter:
    def __init__(self, name: str, root: Mapping[str, Any]) -> None:
        self.rules: list[str] = []
        self._name = name
        self._symbols: dict[str, str] = {}
        self._spacing = spacing = root.get(SPACING, {})
        space = spacing.get("whitespace_pattern") or (r"[ \n\r\t]+" if spacing.get("whitespace_flexible", True) else "")
        self._gap = gap = f"{self._terminal(lark_regex(space))}?" if space else ""
        self._comma = f"{gap} {self._terminal(lark_regex(spacing.get('item_separator', ',')))} {gap}"
        self._colon = f"{gap} {self._terminal(lark_regex(spacing.get('key_separator', ':')))} {gap}"
        self._definitions = {f"#/$defs/{key}": f"{name}_def{n}" for n, key in enumerate(root.get("$defs", ()))}
        for key, schema in root.get("$defs", {}).items():
            self._define(self._definitions[f"#/$defs/{key}"], schema)
        self._define(name, {key: value for key, value in root.items() if key not in ("$defs", SPACING)})

    def _define(self, name: str, schema: Mapping[str, Any]) -> None:
        body = self._value(schema)
        self.rules.append(f"{name}: {body}")

    def _rule(self, body: str, *, terminal: bool = False) -> str:
        if body not in self._symbols:
            symbol = f"{self._name}_{len(self._symbols)}"
            self._symbols[body] = symbol.upper() if terminal else symbol
            self.rules.append(f"{self._symbols[body]}: {body}")
        return self._symbols[body]

    def _terminal(self, body: str) -> str:
        return self._rule(f"({body})", terminal=True)

    def _value(self, schema: Mapping[str, Any]) -> str:
        rules = {**schema, **schema.get(EXACT, {})}
        if "$ref" in rules:
            return self._definitions[rules["$ref"]]
        if "anyOf" in rules:
            return self._rule(" | ".join(map(self._value, rules["anyOf"])))
        if "lexeme" in rules:
            return self._terminal(rules["lexeme"])
        if rules.get("type") == "array":
            return self._enclosed("[]", self._items(rules), empty=not rules.get("minItems"))
        if rules.get("type") == "object":
            empty = not rules.get("required") and not rules.get("minProperties")
            return self._enclosed("{}", self._members(rules), empty=empty)
        spacing = self._spacing
        if "type" in rules:
            spacing = {key: value for key, value in spacing.items() if "escapes" in key} | {
                "whitespace_flexible": False
            }
        return self._rule(f"%json {json.dumps({**schema, SPACING: spacing})}")

    def _enclosed(self, brackets: str, inside: str | None, *, empty: bool) -> str:
        content = f"({inside} {self._gap}){'?' * empty}" if inside else ""
        return self._rule(f'"{brackets[0]}" {self._gap} {content} "{brackets[1]}"')

    def _run(self, item: str, low: int, high: int | None) -> str:
        """From `low` to `high` items, and at least one."""
        if high == 1:
            return item
        return f"{item} ({self._comma} {item}){quantifier(max(low - 1, 0), None if high is None else high - 1)}"

    def _items(self, rules: Mapping[str, Any]) -> str | None:
        """One or more items, or None if there can be none."""
        low, high = rules.get("minItems", 0), rules.get("maxItems")
        if "unique" in rules:
            return self._distinct(tuple(rules["unique"]), low, high, {})
        prefix, tail = rules.get("prefixItems", ()), None
        if high is None or high > len(prefix):
            tail = self._run(self._value(rules["items"]), low - len(prefix), high and high - len(prefix))
        for index, schema in reversed(list(enumerate(prefix))):
            more = f"({self._comma} {tail}){'?' * (index + 1 >= low)}" if tail else ""
            tail = self._rule(f"{self._value(schema)} {more}")
        return tail

    def _distinct(self, unused: tuple[str, ...], low: int, high: int | None, known: dict[Any, str]) -> str | None:
        if not unused or high == 0:
            return None
        if unused not in known:
            ways = []
            for value in unused:
                tail = self._distinct(
                    tuple(each for each in unused if each != value), low - 1, high and high - 1, known
                )
                ways.append(self._terminal(value) + (f" ({self._comma} {tail}){'?' * (low <= 1)}" if tail else ""))
            known[unused] = self._rule(" | ".join(ways))
        return known[unused]

    def _members(self, rules: Mapping[str, Any]) -> str | None:
        """One or more members: the listed ones in their order, and then any others."""
        low, high, required = rules.get("minProperties", 0), rules.get("maxProperties"), set(rules.get("required", ()))
        listed, other = rules.get("properties", {}), self._other_member(rules)
        # tails[n] is all that may follow when n members have been written: "" if only the end, None if even that may
        # not. Counts above `top` all behave as `top` does.
        top = min(len(listed), max(low, 1) if high is None else high)
        tails: list[str | None] = []
        for count in range(top + 1):
            if other and count != high:
                run = self._run(other, low - count, high and high - count)
                tails.append(self._rule(f"({self._comma} {run}){'?' * (count >= low)}" if count else run))
            else:
                tails.append("" if count >= max(low, 1) else None)
        for name, schema in reversed(listed.items()):
            if schema is False:
                continue
            member, after = self._rule(f"{json_literal(name)} {self._colon} {self._value(schema)}"), tails
            tails = []
            for count in range(top + 1):
                rest = None if count == high else after[min(count + 1, top)]
                ways = [] if rest is None else [f"{self._comma if count else ''} {member} {rest}"]
                if name not in required and (without := after[count]) is not None:
                    ways.append(without or '""')
                tails.append(self._rule(" | ".join(ways)) if ways else None)
        return tails[0]

    def _other_member(self, rules: Mapping[str, Any]) -> str | None:
        others = rules.get("others")
        if others is None and "patternProperties" in rules:
            [(pattern, schema)] = rules["patternProperties"].items()
            key = self._value({"type": "string", "pattern": pattern})
            return self._rule(f"{key} {self._colon} {self._value(schema)}")
        if others is None:
            if (schema := rules.get("additionalProperties", {})) is False:
                return None
            others = [(ANY_STRING, schema)]
        taken = " | ".join(map(json_literal, rules.get("properties", ())))
        unlisted = f" & ~{self._terminal(taken)}" if taken else ""
        ways = [f"{self._terminal(f'({names}){unlisted}')} {self._colon} {self._value(each)}" for names, each in others]
        return self._rule(" | ".join(ways))


def lark_regex(pattern: str) -> str:
    """A regex between slashes, on one line."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/{}/".format(re.sub(r"\\.|[/\n\r]", lambda found: escapes.get(found[0], found[0]), pattern))
