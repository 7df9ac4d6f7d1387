"""The arguments that name a model and say how to fetch it, for the commands that load one."""

import argparse
import dataclasses
import os
import re

from tokenwire._common.flags import read_flags
from tokenwire._common.notes import NoteKind
from tokenwire.errors import SetupError
from tokenwire_backend.options import BackendOptions

MODEL_ARGUMENTS = ("positional_model", "model", "model_id", "model_dir")
_MODEL_VARIABLES = ("TOKENWIRE_MODEL", "TOKENWIRE_MODEL_ID", "TOKENWIRE_MODEL_DIR")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the alternatives to --model, which are a positional MODEL and KServe's two flags, and the hub's flags."""
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="A hub name or a folder")
    parser.add_argument("--model-id", metavar="MODEL", help="KServe's name for a hub model; it beats --model-dir")
    parser.add_argument("--model-dir", metavar="FOLDER", help="KServe's name for the model's folder")
    parser.add_argument("--download-dir", metavar="FOLDER", help="Where hub models are kept, in place of HF_HUB_CACHE")
    parser.add_argument(
        "--hf-token", nargs="?", const="", metavar="TOKEN", help="The hub's token, in place of HF_TOKEN"
    )


def read_backend_options(args: argparse.Namespace) -> BackendOptions:
    """Also hands the hub's flags to its client, through the environment that every child process inherits."""
    for variable, value in (("HF_HUB_CACHE", args.download_dir), ("HF_TOKEN", args.hf_token)):
        if value and value != "True":  # --hf-token alone, or True, means the token that the client has saved
            os.environ[variable] = value
    model = chosen_model(args)
    return dataclasses.replace(read_flags(args, BackendOptions), model=model)


def chosen_model(args: argparse.Namespace) -> str:
    """The model that the flags or variables name. KServe always passes --model_dir, so any other flag overrides it."""
    named = {name for name in (args.positional_model, args.model, args.model_id) if name}
    if len(named) > 1:
        raise SetupError(f"name one model, not {' and '.join(sorted(named))}")
    for model in (*named, args.model_dir, *map(os.environ.get, _MODEL_VARIABLES)):
        if model:
            return str(model)
    raise SetupError(
        "no model was given: name a folder, or a hub model such as ORG/NAME. "
        "Put it first, since a flag that takes several values takes every word that follows it"
    )


def recover_model(args: argparse.Namespace) -> None:
    """In `--served-model-name NAME MODEL` the flag takes both words. With no other model, the last is the model.

    No such guess is made after --api-key, where it could send a key to the hub.
    """
    if any(getattr(args, name) for name in MODEL_ARGUMENTS) or any(map(os.environ.get, _MODEL_VARIABLES)):
        return
    names, adapters = getattr(args, "served_model_name", None) or [], args.lora_modules or []
    if len(adapters) > 1 and not re.search(r"[={\[]", adapters[-1]):
        flag, args.positional_model = "--lora-modules", adapters.pop()
    elif len(names) > 1:
        flag, args.positional_model = "--served-model-name", names.pop()
    else:
        return
    args.notes.add(NoteKind.FLAG, flag, f"{args.positional_model}, the last word after {flag}, is taken as the model")
