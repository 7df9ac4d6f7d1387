"""Finds a GGUF model's files: by a path, or among a folder's or a repository's by a name such as Q4_K_M."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from tokenwire._common import hub
from tokenwire.errors import SetupError

_PART = re.compile(r"(?P<stem>.*?)(-(?P<number>\d{5})-of-(?P<count>\d{5}))?(?P<suffix>\.gguf)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix\.gguf$", re.IGNORECASE)
_HUB_FILE = re.compile(r"(\w[\w.-]*/[\w.-]+)/(.+\.gguf)", re.IGNORECASE)
_TAGGED = re.compile(r"(.+):([\w.-]+)")


def is_gguf(location: Path) -> bool:
    """Whether what `locate` gave is a GGUF file. Any other model is a folder."""
    return location.is_file()


def find_gguf(model: str, revision: str | None) -> Path | None:
    """The first file of the GGUF model that this names, downloaded if need be. None if it names another kind."""
    path = Path(os.path.expanduser(model))
    if os.path.isfile(path):
        found = split_files(path)[0] if _PART.fullmatch(path.name) or _has_magic(path) else None
    elif os.path.isdir(path):
        only_gguf = any(path.glob("*.gguf")) and not any(path.glob("*.safetensors"))
        found = _find_in_folder(path, "") if only_gguf else None
    elif (tagged := _TAGGED.fullmatch(model)) and os.path.isdir(folder := os.path.expanduser(tagged[1])):
        found = _find_in_folder(Path(folder), tagged[2])
    elif not model.startswith((".", "/", "~")) and (named := tagged or _HUB_FILE.fullmatch(model)):
        return _download(named[1], revision, named[2])
    elif _PART.fullmatch(model) and (
        model.count("/") != 1 or model.startswith((".", "/", "~")) or path.parent.is_dir()
    ):
        raise SetupError(f"there is no file {model}")
    else:
        return None
    if found and revision is not None:
        raise SetupError(f"--revision is for hub models, and {model} is on this machine")
    return found


def split_files(path: Path) -> list[Path]:
    """Every file of the model that this file is a part of, in order."""
    paths = [path.with_name(name) for name in _part_names(path.name)]
    if missing := [each.name for each in paths if not each.exists()]:
        raise SetupError(f"{path.parent} lacks {missing[0]}, a part of {path.name}: download every part")
    return paths


def choose_files(names: Collection[str], wanted: str) -> list[str]:
    """The files of the one model that `wanted` names by its file or by its type. Empty if there is not just one."""
    models = _models(names)
    if wanted in names and _PART.fullmatch(wanted):
        return next((files for sets in models.values() for files in sets if wanted in files), [])
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}$" if wanted else "", re.IGNORECASE)
    stems = [stem for stem in models if ending.search(stem)]
    if len(stems) > 1 and wanted:  # Q4_K_M does not mean Unsloth's UD-Q4_K_M beside it
        stems = [stem for stem in stems if not stem.lower().endswith(f"ud-{wanted.lower()}")]
    return min(models[stems[0]], key=len) if len(stems) == 1 else []


def _models(names: Collection[str]) -> dict[str, list[list[str]]]:
    """By its name, each model's complete sets of files. Some repositories hold a model both whole and split."""
    models = defaultdict(list)
    for name in sorted(names):
        part = _PART.fullmatch(name)
        if part and int(part["number"] or 1) == 1 and not _NOT_A_MODEL.search(name):
            files = _part_names(name)
            if all(each in names for each in files):
                models[part["stem"]].append(files)
    return models


def _part_names(name: str) -> list[str]:
    part = _PART.fullmatch(name)
    if not part or not int(part["count"] or 0):
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers]


def _has_magic(path: Path) -> bool:
    """Ollama's files have no suffix."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def _find_in_folder(folder: Path, wanted: str) -> Path:
    names = [str(path.relative_to(folder)) for pattern in ("*.gguf", "*/*.gguf") for path in folder.glob(pattern)]
    if files := choose_files(names, wanted):
        return folder / files[0]
    raise _not_found(str(folder), wanted, names)


@functools.cache
def _download(repository: str, revision: str | None, wanted: str) -> Path:
    listed: list[str] = []

    def select(names: Collection[str]) -> list[str]:
        listed[:] = names
        return choose_files(names, wanted)

    folder = hub.download(repository, revision, select, progress=True)
    if not select(list(listed)):
        raise _not_found(repository, wanted, listed)
    return _find_in_folder(folder, select(list(listed))[0])


def _not_found(place: str, wanted: str, names: Collection[str]) -> SetupError:
    choices = ", ".join(sets[0][0] for sets in _models(names).values())
    problem = f"{place} does not have exactly one complete GGUF model" + (f" of the type {wanted}" if wanted else "")
    return SetupError(f"{problem}. Name one as {place}:TYPE or {place}/FILE: it has {choices}" if choices else problem)
