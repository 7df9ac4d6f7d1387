"""Parses the command line of a command that serves a model, in any of the spellings that vLLM takes.

Those are underscores, short forms, abbreviations, dotted keys of a JSON flag, and a YAML file of flags.
"""

import argparse
import contextlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tokenwire._common import logs
from tokenwire._common.flags import read_json_object, with_dashes
from tokenwire._common.notes import NoteKind, Notes, misspelling_of
from tokenwire._common.service_options import ServiceOptions
from tokenwire.cli.model_arguments import MODEL_ARGUMENTS
from tokenwire.cli.vllm_flags import SIDES, option_name
from tokenwire.cli.vllm_flags.table import SHORT_FORMS
from tokenwire.errors import SetupError

log = logging.getLogger(__name__)

_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?P<keys>(\.[^=\s.]+)*)(=(?P<value>.*))?", re.DOTALL)
_OPTIMIZATION_LEVEL = re.compile(r"^-O(?=\d$)")  # -O3, with no space


class ServerParser(argparse.ArgumentParser):
    """Its errors are one line, since the usage would fill a screen."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(usage="%(prog)s [MODEL] [flags]", allow_abbrev=False, **settings)
        self.add_argument("--config", metavar="FILE", help="A YAML file of flags; the command line overrides it")

    def error(self, message: str) -> NoReturn:
        raise SetupError(message)

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        """The result has `notes`, for what had to be adapted."""
        notes = Notes()
        args = self._parse_words(words, notes)
        if args.config is not None:
            try:
                in_file = self._parse_words(self._read_config(Path(args.config)), notes)
            except SetupError as error:
                raise SetupError(f"--config {args.config}: {error}") from None
            has_model = any(getattr(args, name, None) for name in MODEL_ARGUMENTS)
            for name, value in vars(in_file).items():
                if getattr(args, name) is None and not (has_model and name in MODEL_ARGUMENTS):
                    setattr(args, name, value)
        args.notes = notes
        return args

    def _parse_words(self, words: Sequence[str], notes: Notes) -> argparse.Namespace:
        plain: list[str] = []
        dotted: list[tuple[str, str, str]] = []
        unknown: list[str] = []
        remaining = iter(words)
        for word in remaining:
            if word == "--":
                plain += [word, *remaining]
            elif not (found := _FLAG.fullmatch(_OPTIMIZATION_LEVEL.sub("-O=", word))):
                plain.append(word)
            elif (flag := self._full_name(found["name"], notes)) not in self._option_string_actions:
                unknown.append(self._explain_unknown(flag))
            elif not found["keys"]:
                plain.append(flag if found["value"] is None else f"{flag}={found['value']}")
            elif (value := next(remaining, None) if found["value"] is None else found["value"]) is None:
                raise SetupError(f"{word} needs a value")
            else:
                dotted.append((flag, found["keys"][1:], value))
        if unknown:
            raise SetupError("\n".join(unknown))
        args = self.parse_args(plain)
        for flag, path, value in dotted:
            action = self._option_string_actions[flag]
            if action.nargs is not None:
                raise SetupError(f"{flag} takes no JSON, so {flag}.{path} means nothing")
            whole = read_json_object(flag, getattr(args, action.dest) or "{}")
            setattr(args, action.dest, json.dumps(_with_key(whole, path, value)))
        return args

    def _full_name(self, given: str, notes: Notes) -> str:
        flags, name = self._option_string_actions, given.replace("_", "-")
        if name in flags:
            return name
        name = SHORT_FORMS.get(name, name)
        if name in flags or option_name(name) in SIDES or misspelling_of(name, flags):
            return name
        longer = [flag for flag in flags if flag.startswith(name)]
        if len(longer) != 1:
            return name
        notes.add(NoteKind.FLAG, name, f"{name} is read as {longer[0]}")
        return longer[0]

    def _explain_unknown(self, flag: str) -> str:
        if side := SIDES.get(option_name(flag).removeprefix("no_")):
            return f"{flag} is not a flag of `{self.prog}`: give it to `tokenwire {side}`"
        flags = self._option_string_actions
        near = misspelling_of(flag, flags)
        guesses = [near] if near else [each for each in flags if each.startswith(flag)][:5]
        return f"there is no flag {flag}" + (f": did you mean {' or '.join(guesses)}?" if guesses else ": see --help")

    def _read_config(self, path: Path) -> list[str]:
        """The file as the words of a command line."""
        import yaml

        try:
            settings = yaml.safe_load(path.read_bytes()) or {}
        except OSError as error:
            raise SetupError(f"it cannot be read: {error.strerror}") from None
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            # The error's own text quotes the line, which may hold a key.
            mark = getattr(error, "problem_mark", None)
            raise SetupError("it is not valid YAML" + (f" at line {mark.line + 1}" if mark else "")) from None
        if not isinstance(settings, dict):
            raise SetupError("it must map flags to values, as in `max-model-len: 4096`")
        return self.words_for(settings)

    def words_for(self, settings: Mapping[str, Any]) -> list[str]:
        """Flags and their values, as the words of a command line."""
        words = []
        for key, value in settings.items():
            name = with_dashes([f"--{str(key).removeprefix('--')}"])[0].removeprefix("--")
            if name == "config":
                raise SetupError("it cannot name another file")
            if name == "api-key" and not value:
                raise SetupError("api-key is empty: give a key, or remove the line to serve without one")
            if value is True:
                words.append(f"--{name}")
            elif value is False and f"--no-{name}" in self._option_string_actions:
                words.append(f"--no-{name}")
            elif value is False and f"--{name}" not in self._option_string_actions:
                words.append(f"--{name}=false")
            elif isinstance(value, list) and "." not in name:
                words += [f"--{name}={_as_word(each)}" for each in value]
            elif value is not None and value is not False:
                words.append(f"--{name}={_as_word(value)}")
        return words


def log_notes(notes: Notes, options: ServiceOptions, side: str) -> None:
    """Gives each note its line at start-up."""
    if notes:
        logs.configure(options, side)
    for note in notes:
        log.warning("%s", note.message)


def _as_word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)


def _with_key(whole: dict[str, Any], path: str, text: str) -> dict[str, Any]:
    """Sets a dotted key to a JSON value, or to plain text. A key that ends in + extends a list, split at commas."""
    key, _, rest = path.partition(".")
    if rest:
        section = whole.get(key)
        return whole | {key: _with_key(section if isinstance(section, dict) else {}, rest, text)}
    if key.endswith("+"):
        items = whole.get(key[:-1])
        return whole | {key[:-1]: [*(items if isinstance(items, list) else []), *text.split(",")]}
    with contextlib.suppress(ValueError, RecursionError):
        return whole | {key: json.loads(text)}
    return whole | {key: text}
