"""Flags that both servers have."""

import argparse
import os
from dataclasses import dataclass
from typing import Literal

from tokenwire._common.flags import flag
from tokenwire.errors import SetupError


@dataclass(frozen=True)
class ServiceOptions:
    host: str = flag("127.0.0.1", "The address to listen on", metavar="HOST")
    shutdown_grace: float = flag(25.0, "Seconds that work may go on after SIGTERM", metavar="SECONDS", low=0)
    log_level: Literal["debug", "info", "warning", "error"] = flag("info", "The least severe messages to log")
    log_format: Literal["text", "json"] = flag("text", "The form of log lines")
    otlp_traces_endpoint: str | None = flag(None, "Send OpenTelemetry traces to this collector", metavar="URL")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """The ways to name a model beside --model."""
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="A hub name or a folder")
    parser.add_argument("--model-id", metavar="MODEL", help="KServe's name for a hub model; it beats --model-dir")
    parser.add_argument("--model-dir", metavar="FOLDER", help="KServe's name for the model's folder")


def chosen_model(args: argparse.Namespace) -> str:
    """KServe passes --model_dir whatever else is given, so that one comes last."""
    named = {name for name in (args.positional_model, args.model, args.model_id) if name}
    if len(named) > 1:
        raise SetupError(f"name one model, not {' and '.join(sorted(named))}")
    variables = (os.environ.get(f"TOKENWIRE_{name}") for name in ("MODEL", "MODEL_ID", "MODEL_DIR"))
    for model in (*named, args.model_dir, *variables):
        if model:
            return str(model)
    raise SetupError("no model was given: name a folder, or a hub model such as ORG/NAME")
