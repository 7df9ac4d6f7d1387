"""Takes vLLM's flags and variables: each is honoured, left out with a note, or refused.

`add_vllm_flags` gives a parser the flags that it lacks. After parsing, `translate` applies table.py and variables.py
to the arguments, so that `read_flags` sees only our own options.
"""

import argparse
import dataclasses
import json
import os
from typing import Any

from tokenwire._common.flags import read_json_object
from tokenwire._common.notes import NoteKind
from tokenwire.cli.vllm_flags.rules import Honoured, NotNeeded, RefusedFlag, Rule, Translated, VllmSetting, Widened
from tokenwire.cli.vllm_flags.table import FLAG_RULES
from tokenwire.cli.vllm_flags.variables import ANY_OTHER, SERVICE_LINK, VARIABLE_RULES
from tokenwire.errors import SetupError
from tokenwire_backend.options import BackendOptions
from tokenwire_frontend.options import FrontendOptions

SIDES = {"download_dir": "backend", "hf_token": "backend"} | {
    field.name: side
    for side, options in (("frontend", FrontendOptions), ("backend", BackendOptions))
    for field in dataclasses.fields(options)
    if "flag" in field.metadata
}
"""The command that takes each of our own options."""


def option_name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")


def is_our_option(setting: VllmSetting) -> bool:
    return option_name(setting.name) in SIDES


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """Only the translated ones show in --help."""
    for rule, setting in _foreign_flags():
        shown = f"vLLM's flag, taken {rule.text}" if isinstance(rule, Translated) else argparse.SUPPRESS
        if setting.takes is None:
            parser.add_argument(setting.name, action=argparse.BooleanOptionalAction, help=shown)
        else:
            parser.add_argument(setting.name, nargs="+" if setting.takes == "..." else None, metavar="X", help=shown)


def translate(args: argparse.Namespace) -> None:
    """Changes `args` in place, and adds to `args.notes`. Then it raises one error, with a line for each refusal."""
    translation = _Translation(args)
    for rule in FLAG_RULES:
        if isinstance(rule, Widened):
            for setting in rule.settings:
                translation.decide(rule, setting, getattr(args, option_name(setting.name), None))
    for rule, setting in _foreign_flags():
        translation.decide(rule, setting, getattr(args, option_name(setting.name)))

    known = {setting.name: (rule, setting) for rule in VARIABLE_RULES for setting in rule.settings}
    for name, value in sorted(os.environ.items()):
        if name.startswith("VLLM_") and value and not SERVICE_LINK.match(f"{name}={value}"):
            translation.decide(*known.get(name, (ANY_OTHER, VllmSetting(name, ""))), value)
    if translation.refusals:
        raise SetupError("\n".join(translation.refusals))


def _foreign_flags() -> list[tuple[Rule, VllmSetting]]:
    rules = (rule for rule in FLAG_RULES if not isinstance(rule, Honoured | Widened))
    return [(rule, setting) for rule in rules for setting in rule.settings if not is_our_option(setting)]


class _Translation:
    """A message never holds a value from the environment, which may be a secret."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.refusals: list[str] = []

    def decide(self, rule: Rule, setting: VllmSetting, value: Any) -> None:
        if value is None:
            return
        name = "--no-" + setting.name.removeprefix("--") if value is False else setting.name

        def tell(message: str) -> None:
            self._args.notes.add(NoteKind.FLAG, setting.name, f"{name} {message}")

        try:
            match rule:
                case Widened():
                    setattr(self._args, option_name(name), rule.rewrite(value, tell))
                case NotNeeded():
                    tell(f"is not needed: {rule.text}")
                case RefusedFlag() if setting.is_neutral(value):
                    tell("is not needed: that value changes nothing")
                case RefusedFlag():
                    raise SetupError(rule.text)
                case Translated():
                    for option, translated in rule.translate(value, tell).items():
                        if outcome := self._set(option, translated, from_variable=setting.is_variable):
                            tell(outcome)
        except SetupError as error:
            self.refusals.append(f"{name} is refused: {error}")

    def _set(self, option: str, value: Any, *, from_variable: bool) -> str | None:
        """Returns what there is to tell. Our own flag beats vLLM's, and our own variable beats vLLM's variable."""
        flag, variable = flag_name(option), f"TOKENWIRE_{option.upper()}"
        if not hasattr(self._args, option):
            elsewhere = f"it stands for {flag}, which only `tokenwire {SIDES[option]}` takes"
            if not from_variable:
                raise SetupError(elsewhere)
            return f"has no effect here: {elsewhere}"
        if (given := getattr(self._args, option)) is not None:
            if option != "hf_overrides":
                return f"gives way to {flag}"
            value = json.dumps(json.loads(value) | read_json_object(flag, given))
        elif from_variable and os.environ.get(variable):
            return f"gives way to {variable}"
        setattr(self._args, option, value)
        return f"acts as {flag}" if from_variable else None
