"""The arguments that name a model, for the commands that load one."""

import argparse
import os

from tokenwire.errors import SetupError


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the alternatives to --model: a positional MODEL, and KServe's two flags."""
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="A hub name or a folder")
    parser.add_argument("--model-id", metavar="MODEL", help="KServe's name for a hub model; it beats --model-dir")
    parser.add_argument("--model-dir", metavar="FOLDER", help="KServe's name for the model's folder")


def chosen_model(args: argparse.Namespace) -> str:
    """The model that the flags or variables name. KServe always passes --model_dir, so any other flag overrides it."""
    named = {name for name in (args.positional_model, args.model, args.model_id) if name}
    if len(named) > 1:
        raise SetupError(f"name one model, not {' and '.join(sorted(named))}")
    variables = (os.environ.get(f"TOKENWIRE_{name}") for name in ("MODEL", "MODEL_ID", "MODEL_DIR"))
    for model in (*named, args.model_dir, *variables):
        if model:
            return str(model)
    raise SetupError("no model was given: name a folder, or a hub model such as ORG/NAME")
