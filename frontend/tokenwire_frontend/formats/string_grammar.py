"""A string's schema as a Lark terminal, for the formats that write strings without JSON's quotes and escapes."""

import re

from tokenwire_frontend.formats.lark import ANY_TEXT, literal
from tokenwire_frontend.formats.schema_branches import Branch, UnsupportedSchemaError

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|2000"
_DATE = rf"([1-9]\d{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_CLOCK_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
# Each matches the usual spellings of its format, and nothing that is not valid.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|{_CLOCK_SPAN}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK_SPAN})?)",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:([\w.~:/?@!$&'()*+,;=-]|%{_HEX}{{2}})+(#[\w.~:/?=&-]*)?",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
# JSON Schema's classes are ASCII, and those of Lark's regular expressions are Unicode.
_REWRITTEN = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n", "\r": r"\r"}
_REWRITABLE = re.compile(r"\\.|[/\r\n]", re.DOTALL)


def string_conditions(branch: Branch) -> list[str]:
    """Terminal expressions that a string must all match. A `format` that is not known is an annotation."""
    conditions = []
    if "enum" in branch:
        conditions.append(f"({' | '.join(map(literal, branch['enum']))})")
    if "minLength" in branch or "maxLength" in branch:
        least, most = count_range(branch, "minLength", "maxLength")
        conditions.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    if known := _FORMATS.get(str(branch.get("format"))):
        conditions.append(_regex(known))
    if pattern := str(branch.get("pattern") or ""):
        # A pattern may match anywhere in the string, unless it is anchored.
        before = "" if re.search(r"(^|[(|]|\(\?:)\^", pattern) else ANY_TEXT
        after = "" if re.search(r"(?<!\\)\$($|[)|])", pattern) else ANY_TEXT
        conditions.append(f"({before} {_regex(pattern)} {after})")
    return conditions


def count_range(branch: Branch, least_keyword: str, most_keyword: str) -> tuple[int, int | None]:
    least, most = branch.get(least_keyword, 0), branch.get(most_keyword)
    if (
        not isinstance(least, int)
        or not isinstance(most, int | None)
        or least < 0
        or (most is not None and most < least)
    ):
        raise UnsupportedSchemaError(f'"{least_keyword}" and "{most_keyword}" must be counts, the least first')
    return least, most


def _regex(pattern: str) -> str:
    return f"/{_REWRITABLE.sub(lambda found: _REWRITTEN.get(found[0], found[0]), pattern)}/"
