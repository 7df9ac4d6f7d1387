"""Command-line flags declared as dataclass fields.

A field `max_model_len` is the flag `--max-model-len`, also spelt with underscores, and the variable
`TOKENWIRE_MAX_MODEL_LEN`. A flag overrides the variable, which overrides the default.
"""

import argparse
import dataclasses
import json
import math
import os
import re
import types
import typing
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from tokenwire.errors import SetupError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T")
OptionsT = TypeVar("OptionsT", bound="DataclassInstance")

# Values to ignore: a Service named tokenwire makes Kubernetes set TOKENWIRE_PORT=tcp://10.0.0.1:80 in every pod.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")
_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_SCALED = re.compile(r"(\d{1,15}(?:\.\d+)?)([kmgtKMGT])")
_SCALES = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclasses.dataclass(frozen=True)
class _FlagSpec:
    help: str
    metavar: str | None
    aliases: Sequence[str]
    low: float | None
    high: float | None
    unset: Sequence[str]


def flag(
    default: T,
    help: str,
    *,
    metavar: str | None = None,
    aliases: Sequence[str] = (),
    low: float | None = None,
    high: float | None = None,
    secret: bool = False,
    unset: Sequence[str] = (),
) -> T:
    """Declares a field whose type is bool, int, float, str, Literal, dict, one of those or None, or tuple[str, ...].

    A dict is given as a JSON object. `unset` lists the values that stand for the default, such as "auto".
    """
    return dataclasses.field(
        default=default, repr=not secret, metadata={"flag": _FlagSpec(help, metavar, aliases, low, high, unset)}
    )


def add_flags(parser: argparse.ArgumentParser, options: type[OptionsT], *, skip: Sequence[str] = ()) -> None:
    """Adds the flags of a dataclass. A flag that the parser already has is skipped, so dataclasses can share one."""
    parser.allow_abbrev = False
    known = {action.dest for action in parser._actions}
    for name, kind, default, declared in _fields(options):
        if name in skip or name in known:
            continue
        names = [f"--{each.replace('_', '-')}" for each in (name, *declared.aliases)]
        shown = "" if default in (None, (), "", False) else f" (default: {default})"
        settings: dict[str, Any] = {"dest": name, "default": None, "help": (declared.help + shown).replace("%", "%%")}
        if kind is bool:
            settings["action"] = argparse.BooleanOptionalAction
        elif typing.get_origin(kind) is tuple:
            settings.update(action="extend", nargs="+", metavar=declared.metavar)
        elif typing.get_origin(kind) is Literal:
            settings["metavar"] = "|".join(typing.get_args(kind))
        else:
            settings["metavar"] = declared.metavar or {int: "N", float: "X", dict: "JSON"}.get(kind, "TEXT")
        parser.add_argument(*names, **settings)


def with_dashes(argv: Sequence[str]) -> list[str]:
    """Spells `--max_model_len=1` as `--max-model-len=1`, leaving values alone."""
    end = argv.index("--") if "--" in argv else len(argv)
    dashed = [re.sub(r"^--\w[\w-]*(?==|$)", lambda name: name[0].replace("_", "-"), word) for word in argv[:end]]
    return [*dashed, *argv[end:]]


def read_flags(args: argparse.Namespace, options: type[OptionsT], environ: Mapping[str, str] = os.environ) -> OptionsT:
    """Builds the dataclass from parsed flags and the environment, checking types and ranges."""
    values = {}
    for name, kind, _, declared in _fields(options):
        source, given = f"--{name.replace('_', '-')}", getattr(args, name, None)
        if given is None:
            source = f"TOKENWIRE_{name.upper()}"
            given = environ.get(source)
            if not given or _SERVICE_LINK.match(given):
                continue
        if given not in declared.unset:
            values[name] = _convert(source, given, kind, declared)
    return options(**values)


def restore_options(options: type[OptionsT], values: Mapping[str, Any]) -> OptionsT:
    """Rebuilds a dataclass that was sent to another process as JSON, where its tuples became lists."""
    return options(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})


def read_json_object(source: str, text: str) -> dict[str, Any]:
    """`source` is the flag or variable that an error names."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{source} is not valid JSON ({error}): in a shell, put it in single quotes") from None
    if not isinstance(value, dict):
        raise SetupError(f'{source} must be a JSON object, such as {{"key": "value"}}')
    return value


def _fields(options: type[OptionsT]) -> list[tuple[str, Any, Any, _FlagSpec]]:
    hints = typing.get_type_hints(options)
    found = []
    for field in dataclasses.fields(options):
        kind = hints[field.name]
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        if typing.get_origin(kind) is dict:
            kind = dict
        if "flag" in field.metadata:
            found.append((field.name, kind, field.default, field.metadata["flag"]))
    return found


def _convert(source: str, given: Any, kind: Any, declared: _FlagSpec) -> Any:
    if typing.get_origin(kind) is tuple:
        return tuple(given.split() if isinstance(given, str) else given)
    if typing.get_origin(kind) is Literal:
        choices = {choice.lower(): choice for choice in typing.get_args(kind)}
        if given.lower() not in choices:
            raise SetupError(f"{source} must be one of {', '.join(choices.values())}, not {given!r}")
        return choices[given.lower()]
    if kind is dict:
        return read_json_object(source, given)
    if kind is bool:
        if str(given).lower() not in _BOOLEANS:
            raise SetupError(f"{source} must be true or false, not {given!r}")
        return _BOOLEANS[str(given).lower()]
    if kind is str:
        return given
    try:
        number = _whole_number(given) if kind is int else kind(given)
    except ValueError:
        raise SetupError(f"{source} must be {'a whole' if kind is int else 'a'} number, not {given!r}") from None
    if kind is float and not math.isfinite(number):
        raise SetupError(f"{source} must be a finite number, not {given}")
    if declared.low is not None and number < declared.low:
        raise SetupError(f"{source} must be at least {declared.low}, not {given}")
    if declared.high is not None and number > declared.high:
        raise SetupError(f"{source} must be at most {declared.high}, not {given}")
    return number


def _whole_number(text: str) -> int:
    """As in vLLM, a suffix in lower case is decimal and one in upper case binary: 32k is 32,000 and 32K is 32,768."""
    scaled = _SCALED.fullmatch(text)
    return int(Decimal(scaled[1]) * _SCALES[scaled[2]]) if scaled else int(text)
