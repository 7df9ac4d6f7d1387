"""Reads `LLM`'s arguments as the flags of `tokenwire serve`, which are honoured, told or refused."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

from tokenwire._common.flags import read_flags
from tokenwire.cli import serve, vllm_flags
from tokenwire.cli.command_line import ServerParser
from tokenwire.cli.model_arguments import read_backend_options
from tokenwire.errors import SetupError
from tokenwire_backend.options import BackendOptions, EngineOptions
from tokenwire_frontend.options import FrontendOptions
from tokenwire_frontend.prompt.options import PromptOptions

log = logging.getLogger(__name__)

# vLLM's LLM returns a reply's text as the model wrote it.
_DEFAULTS = {"tool_call_parser": "none", "reasoning_parser": "none"}
_CACHE_OPTIONS = ("kv_offloading_size", "kv_cache_dir", "kv_cache_dir_size", "kv_events_config")
_ENGINE_OPTIONS = {"seed", "download_dir", "hf_token", *_CACHE_OPTIONS}.union(
    *({field.name for field in dataclasses.fields(options)} for options in (EngineOptions, PromptOptions))
)


def read_arguments(arguments: Mapping[str, Any]) -> tuple[FrontendOptions, BackendOptions]:
    parser = ServerParser(prog="tokenwire serve")
    serve.configure(parser)
    given = {name: _plain(value) for name, value in arguments.items() if value is not None}
    args = parser.parse(parser.words_for(given))
    vllm_flags.translate(args)
    if read_flags(args, BackendOptions).data_parallel_size > 1:
        raise SetupError(
            "an LLM is one engine in this process, so data_parallel_size must be 1: make an LLM in each of several "
            "processes, or use `tokenwire batch --data-parallel-size N` or `tokenwire serve`"
        )
    for name, value in _DEFAULTS.items():
        setattr(args, name, getattr(args, name) or value)
    for note in args.notes:
        log.warning("%s", note.message)
    for name in sorted(given.keys() & vllm_flags.SIDES.keys() - _ENGINE_OPTIONS):
        log.warning("%s is not needed: it is a setting of the server", name)

    prompt_options = read_flags(args, PromptOptions)
    frontend = FrontendOptions(**vars(prompt_options), seed=read_flags(args, FrontendOptions).seed, failover_timeout=0)
    backend = read_backend_options(args)
    names = [*(field.name for field in dataclasses.fields(EngineOptions)), *_CACHE_OPTIONS]
    engine_options = {name: getattr(backend, name) for name in names}
    if backend.role != "both" or backend.kv_transfer_port is not None:
        log.warning("An LLM runs whole requests, and takes no part in a split between prefill and decode")
    own: dict[str, Any] = {
        "in_process": True,
        "enable_admin_api": True,
        "stall_timeout": float("inf"),
        "max_waiting_requests": 1 << 30,
    }
    return frontend, BackendOptions(**engine_options | own)


def _plain(value: Any) -> Any:
    """Paths, torch's dtypes and classes, as a command line spells them."""
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, type):
        return f"{value.__module__}:{value.__qualname__}"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value
