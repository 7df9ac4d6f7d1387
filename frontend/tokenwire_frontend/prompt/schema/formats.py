"""The values of `format` that are enforced."""

import functools

from tokenwire_frontend.prompt.schema.patterns import SchemaPattern, read_pattern

LLGUIDANCE_FORMATS = frozenset(
    {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
)
"""llguidance has a grammar of its own for these. The patterns below serve where that cannot, and in the check."""

INTEGER_FORMATS = {
    **{f"int{bits}": (-(1 << bits - 1), (1 << bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, (1 << bits) - 1) for bits in (8, 16, 32, 64)},
}

_HEX = "[0-9a-fA-F]"
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:([0-5]\d|60)(\.\d+)?([zZ]|[+-]{_CLOCK})"
_TIME_SPAN = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEXTET = _HEX + "{1,4}"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_URI_TEXT = rf"([\w.~:/?#\[\]@!$&'()*+,;=-]|%{_HEX}{{2}})*"
_POINTER = "(/([^/~]|~[01])*)*"
_BASE64 = "([a-zA-Z0-9+/]{4})*([a-zA-Z0-9+/]{2}==|[a-zA-Z0-9+/]{3}=)?"


def _hextets(most: int) -> str:
    return f"({_HEXTET}(:{_HEXTET}){{0,{most - 1}}})?" if most else ""


STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_TIME_SPAN})?|{_TIME_SPAN})",
    "email": rf"{_ATOM}(\.{_ATOM})*@({_LABEL}(\.{_LABEL})*|\[{_IPV4}\])",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": "|".join([f"{_HEXTET}(:{_HEXTET}){{7}}", *(f"{_hextets(n)}::{_hextets(7 - n)}" for n in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}",
    "uri-reference": _URI_TEXT,
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    "byte": _BASE64,
    "base64": _BASE64,
}


@functools.cache
def format_pattern(name: str) -> SchemaPattern:
    return read_pattern(f"^({STRING_FORMATS[name]})$")
