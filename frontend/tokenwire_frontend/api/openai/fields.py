"""Strict reading of JSON requests.

Every key of an object is read, declared harmless or refused by name, so nothing is dropped silently. `null` means
unset. A value that comes out of here fits its protobuf field; whether it makes sense is for the prompt layer to say.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple, NoReturn

import msgspec

from tokenwire.errors import RequestError

Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class Kind(NamedTuple):
    """A type for msgspec to check, and what an error calls it."""

    shape: Any
    wanted: str


BOOL = Kind(bool, "true or false")
INT32 = Kind(Int32, "a whole number that fits 32 bits")
INT64 = Kind(Int64, "a whole number that fits 64 bits, signed")
NUMBER = Kind(float, "a number")
TEXT = Kind(str, "a string")
TEXTS = Kind(list[str], "a list of strings")
IDS = Kind(list[Int32], "a list of token ids")
OBJECT = Kind(dict, "an object")
LIST = Kind(list, "a list")
ANYTHING = Kind(Any, "anything")

_BODY = "the request's body"
# msgspec reports a lone surrogate as truncated input, which would send people the wrong way.
_HALF_PAIR = re.compile(rb"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|[c-fC-F](?<!\\u[dD][89abAB]..\\u..))")


def parse_json(source: bytes | str | Mapping[str, Any], field: str = "") -> Any:
    """Decodes JSON text. A mapping takes the same way, so that it can hold no NaN or half character either."""
    subject = field or _BODY
    text = b""
    try:
        source = source if isinstance(source, bytes | str) else json.dumps(source)
        text = source if isinstance(source, bytes) else source.encode()
        return msgspec.json.decode(text)
    except RecursionError:
        raise RequestError(f"{subject} is nested too deeply", field=field) from None
    except (ValueError, TypeError) as error:
        reason = "a string holds half of a surrogate pair" if _HALF_PAIR.search(text) else str(error)
        raise RequestError(f"{subject} is not valid JSON: {reason}", field=field) from None


def json_text(value: Any, field: str) -> str:
    """The text of a value, with its keys in the order that they came: templates and grammars depend on it."""
    try:
        return msgspec.json.encode(value).decode()
    except RecursionError:
        raise RequestError(f"{field} is nested too deeply", field=field) from None


def shown(value: Any) -> str:
    """A short quotation of a user's value for an error message."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    return _clipped(json.dumps(value[:64] if isinstance(value, str) else value, ensure_ascii=False))


def _clipped(text: str) -> str:
    return text if len(text) <= 64 else text[:61] + "..."


def checked(value: Any, kind: Kind, field: str) -> Any:
    if kind in (INT32, INT64) and isinstance(value, float) and value.is_integer():
        value = int(value)  # languages with one number type write 5 as 5.0
    try:
        return msgspec.convert(value, kind.shape)
    except msgspec.ValidationError as error:
        item = re.search(r"`\$((?:\[\d+\])+)`$", str(error))
        fault = f"{field}{item[1]} does not fit" if item else f"got {shown(value)}"
        raise RequestError(f"{field} must be {kind.wanted}; {fault}", field=field) from None


class Fields:
    """The keys of one JSON object that have not been read yet."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise RequestError(f"{path or _BODY} must be a JSON object; got {shown(value)}", field=path)
        self._left = {key: each for key, each in value.items() if each is not None}
        self._prefix = f"{path}." if path else ""

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def path(self, key: str) -> str:
        return self._prefix + _clipped(key)

    def take(self, key: str, kind: Kind) -> Any:
        """The checked value, or None if it is unset."""
        return checked(self._left.pop(key), kind, self.path(key)) if key in self._left else None

    def need(self, key: str, kind: Kind) -> Any:
        if key not in self._left:
            self.refuse(key, f"is required: {kind.wanted}")
        return self.take(key, kind)

    def one_of(self, key: str, *allowed: str) -> str | None:
        value: str | None = self.take(key, TEXT)
        if value is not None and value not in allowed:
            self.refuse(key, f"must be {' or '.join(map(shown, allowed))}; got {shown(value)}")
        return value

    def child(self, key: str) -> "Fields":
        """The fields of a nested object, which has none if it is unset."""
        return Fields(self._left.pop(key, {}), self.path(key))

    def children(self, key: str) -> Iterator["Fields"]:
        for index, value in enumerate(self.take(key, LIST) or ()):
            yield Fields(value, f"{self.path(key)}[{index}]")

    def skip(self, *harmless: str) -> None:
        """Passes keys that cannot change the output."""
        for key in harmless:
            self._left.pop(key, None)

    def only_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Passes features that this server lacks as long as they are switched off."""
        for key, default in defaults.items():
            if self._left.pop(key, default) != default:
                self.refuse(key, f"is not supported; leave it out or set it to {json.dumps(default)}")

    def rest(self) -> dict[str, Any]:
        """Hands the unread keys to a caller who answers for them."""
        return self._left

    def finish(self) -> None:
        for key in self._left:
            self.refuse(key, "is not supported; leave it out")

    def refuse(self, key: str, why: str) -> NoReturn:
        raise RequestError(f"{self.path(key)} {why}", field=self.path(key))
