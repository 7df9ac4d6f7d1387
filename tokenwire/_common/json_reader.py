"""Reads JSON requests into `msgspec.Struct`s, with a decision for every key.

A key is a field of the Struct, has a rule in its `other_fields`, or is unknown. An unknown key is refused if it looks
like a misspelling, and is otherwise left out with a note. `null` means unset, and 5.0 or "5" pass for 5.

A value that comes out of here has the right type. Whether it makes sense is for the prompt layer to say.
"""

import codecs
import functools
import json
import re
import typing
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NoReturn, TypeVar

import msgspec
from msgspec import inspect

from tokenwire._common.input_size import check_json_size
from tokenwire._common.notes import NoteKind, Notes, misspelling_of
from tokenwire.errors import RequestError

Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1, description="a whole number that fits 32 bits")]
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1, description="a whole number that fits 64 bits, signed")]
TokenIds = Annotated[list[Int32], msgspec.Meta(description="a list of token ids")]

_BODY = "the request's body"
_OBJECTS = "a list of objects"
_EMPTY: tuple[Any, ...] = (False, "", [], {})
_MAX_UNKNOWN_NAMES = 256
# An escaped backslash or a whole surrogate pair, which stay as they are; or else half of a pair.
_SURROGATES = re.compile(rb"(?i)\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})")
_TYPE_WORDS = {
    inspect.BoolType: "true or false",
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.StrType: "a string",
    inspect.ListType: "a list",
}


@dataclass(frozen=True)
class Harmless:
    """A key that cannot change the output. It gets no note."""


@dataclass(frozen=True)
class Alias:
    """Another API's name for one of our fields."""

    name: str


@dataclass(frozen=True)
class LeftOut:
    """A feature that this server lacks. It gets a note, unless its value is one that switches it off."""

    why: str
    off: tuple[Any, ...] = _EMPTY


@dataclass(frozen=True)
class Refused:
    """A feature without which the answer would be wrong. It is refused, unless its value switches it off."""

    why: str
    off: tuple[Any, ...] = _EMPTY


FieldRule = Harmless | Alias | LeftOut | Refused


class JsonObject(msgspec.Struct, kw_only=True):
    """A field may hold other JsonObjects, alone or in a list. Where it allows several, their tags tell them apart.

    An error says what a field must be in the words of its `msgspec.Meta(description=...)`, if it has one.
    """

    other_fields: ClassVar[Mapping[str, FieldRule]] = {}


S = TypeVar("S", bound=JsonObject)
S2 = TypeVar("S2", bound=JsonObject)


class JsonReader:
    """Reads the JSON of one request, and collects the notes on it."""

    def __init__(self) -> None:
        self.notes = Notes()
        self._unknown_names: set[tuple[type, str]] = set()

    def parse(self, source: object, field: str = "") -> Any:
        """Decodes JSON text. Python values are encoded first, so that they pass the same checks."""
        subject = field or _BODY
        try:
            if not isinstance(source, bytes):
                text = source if isinstance(source, str) else json.dumps(source, default=_as_dict)
                source = text.encode(errors="backslashreplace")
            source = source.removeprefix(codecs.BOM_UTF8)
            check_json_size(source, field)
            try:
                return msgspec.json.decode(source)
            except msgspec.DecodeError:
                value = msgspec.json.decode(_SURROGATES.sub(lambda found: rb"\ufffd" if found[1] else found[0], source))
        except RecursionError:
            raise RequestError(f"{subject} is nested too deeply", field=field) from None
        except (ValueError, TypeError) as error:
            raise RequestError(f"{subject} is not valid JSON: {error}", field=field) from None
        self.notes.add(NoteKind.ADAPTED_VALUE, field, f"half of a surrogate pair in {subject} was replaced by U+FFFD")
        return value

    def parse_object(self, source: object) -> dict[str, Any]:
        return _object(self.parse(source), "")

    def read(self, value: Any, struct: type[S], path: str = "", *, also_known: Collection[str] = ()) -> S:
        """`path` is where `value` is in the request. `also_known` has more names to check misspellings against."""
        fields = _fields_of(struct)
        given: dict[str, Any] = {}
        for key, each in _object(value, path).items():
            if each is None or key == struct.__struct_config__.tag_field:
                continue
            name = key if key in fields else self._decide(struct, value, given, key, path, also_known)
            if name is not None:
                nested = fields[name].nested
                given[name] = self._read_nested(each, nested, _join(path, key)) if nested else each
        try:
            return msgspec.convert(given, struct, strict=False)
        except msgspec.ValidationError as error:
            raise _wrong_field(str(error), struct, given, value, path) from None

    def read_both(self, value: Any, first: type[S], second: type[S2]) -> tuple[S, S2]:
        """Reads one object whose fields are declared in two Structs."""
        names = {*_fields_of(first), *first.other_fields}
        rest = {key: each for key, each in _object(value, "").items() if key not in names}
        others = self.read(rest, second, also_known=_fields_of(first))
        return self.read({key: each for key, each in value.items() if key in names}, first), others

    def _read_nested(self, value: Any, structs: tuple[type[JsonObject], ...], path: str) -> Any:
        if isinstance(value, list):
            return [
                self._read_nested(each, structs, f"{path}[{at}]") if isinstance(each, dict) else each
                for at, each in enumerate(value)
            ]
        if not isinstance(value, dict):
            return value
        tag_field = structs[0].__struct_config__.tag_field
        if tag_field is None or (tag := value.get(tag_field)) is None:
            return self.read(value, structs[0], path)
        tags = [struct.__struct_config__.tag for struct in structs]
        if tag not in tags:
            refuse(_join(path, tag_field), f"must be {' or '.join(map(shown, tags))}; got {shown(tag)}")
        return self.read(value, structs[tags.index(tag)], path)

    def _decide(
        self,
        struct: type[JsonObject],
        value: dict[str, Any],
        given: dict[str, Any],
        key: str,
        path: str,
        also_known: Collection[str],
    ) -> str | None:
        """Handles a key that is not a field. Returns the field that it stands for, if any."""
        field = _join(path, key)
        match struct.other_fields.get(key):
            case Alias(name) if value.get(name) is None and name not in given:
                return name
            case Alias(name) if value[key] not in (value.get(name), given.get(name)):
                self.leave_out(field, f"{name} is set too, and wins")
            case LeftOut(why, off) if value[key] not in off:
                self.leave_out(field, why)
            case Refused(why, off) if value[key] not in off:
                refuse(field, why)
            case None:
                self._check_spelling(struct, key, field, also_known)
                self.notes.add(NoteKind.UNKNOWN_FIELD, field, f"{field} was left out: it is not a known field")
        return None

    def leave_out(self, field: str, why: str) -> None:
        self.notes.add(NoteKind.IGNORED_FIELD, field, f"{field} was left out: {why}")

    def _check_spelling(self, struct: type[JsonObject], key: str, field: str, also_known: Collection[str]) -> None:
        if (struct, key) in self._unknown_names:
            return
        if len(self._unknown_names) == _MAX_UNKNOWN_NAMES:
            refuse(field, f"is unknown, and a request may have at most {_MAX_UNKNOWN_NAMES} unknown fields")
        self._unknown_names.add((struct, key))
        accepted = (name for name, rule in struct.other_fields.items() if isinstance(rule, Alias | Harmless))
        if right := misspelling_of(key[:64], (*_fields_of(struct), *also_known, *accepted)):
            refuse(field, f"is not a known field. Did you mean {right}?")


def refuse(field: str, why: str) -> NoReturn:
    raise RequestError(f"{field} {why}", field=field)


def json_text(value: Any, field: str) -> str:
    """The text of a value, with its keys in the order that they came: templates and grammars depend on it."""
    try:
        return msgspec.json.encode(value).decode()
    except RecursionError:
        raise RequestError(f"{field} is nested too deeply", field=field) from None


def shown(value: Any) -> str:
    """A short quotation of a user's value for a message."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    return _clipped(json.dumps(value[:64] if isinstance(value, str) else value, ensure_ascii=False))


@dataclass(frozen=True)
class _DeclaredField:
    required: bool
    wanted: str
    """What it must be, in words."""
    nested: tuple[type[JsonObject], ...]


@functools.cache
def _fields_of(struct: type[JsonObject]) -> dict[str, _DeclaredField]:
    return {
        field.encode_name: _DeclaredField(
            field.required, _describe(inspect.type_info(field.type)), tuple(dict.fromkeys(_structs_in(field.type)))
        )
        for field in msgspec.structs.fields(struct)
    }


def _structs_in(annotation: Any) -> Iterator[type[JsonObject]]:
    if isinstance(annotation, type) and issubclass(annotation, JsonObject):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _structs_in(argument)


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.Metadata():
            return (kind.extra_json_schema or {}).get("description") or _describe(kind.type)
        case inspect.UnionType():
            return " or ".join(dict.fromkeys(_describe(each) for each in kind.types if each != inspect.NoneType()))
        case inspect.LiteralType():
            return " or ".join(map(shown, kind.values))
        case inspect.ListType(inspect.StrType()):
            return "a list of strings"
        case inspect.ListType(inspect.StructType() | inspect.DictType()):
            return _OBJECTS
    return _TYPE_WORDS.get(type(kind), "an object")


def _wrong_field(
    error: str, struct: type[JsonObject], given: dict[str, Any], sent: dict[str, Any], path: str
) -> RequestError:
    """Rewrites msgspec's message, such as "Expected `int`, got `str` - at `$.stop_token_ids[2]`"."""
    fields = _fields_of(struct)
    if found := re.search(r"`\$\.(\w+)((?:\[\d+\])*)[^`]*`$", error):
        name, item = found.groups()
        aliases = (key for key, rule in struct.other_fields.items() if rule == Alias(name))
        key = next(key for key in (name, *aliases) if sent.get(key) is not None)
        field = _join(path, key)
        if item and fields[name].wanted == _OBJECTS:
            return RequestError(f"{field}{item} must be a JSON object", field=field + item)
        fault = f"{field}{item} does not fit" if item else f"got {shown(sent[key])}"
        return RequestError(f"{field} must be {fields[name].wanted}; {fault}", field=field)
    name = next(name for name, declared in fields.items() if declared.required and name not in given)
    return RequestError(f"{_join(path, name)} is required: {fields[name].wanted}", field=_join(path, name))


def _object(value: Any, path: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RequestError(f"{path or _BODY} must be a JSON object; got {shown(value)}", field=path)
    return value


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return dict(value)


def _join(path: str, key: str) -> str:
    return f"{path}.{_clipped(key)}" if path else _clipped(key)


def _clipped(text: str) -> str:
    return text if len(text) <= 64 else text[:61] + "..."
