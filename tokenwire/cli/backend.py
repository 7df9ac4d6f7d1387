"""`tokenwire backend`. Run as a module, it is the child of `tokenwire serve`."""

import argparse
import gc
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

from tokenwire._common import children, logs, network, tracing
from tokenwire._common.flags import add_flags, restore_options
from tokenwire.cli import vllm_flags
from tokenwire.cli.command_line import log_notes
from tokenwire.cli.model_arguments import add_model_arguments, read_backend_options, recover_model
from tokenwire.errors import SetupError
from tokenwire_backend.options import BackendOptions

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_flags(parser, BackendOptions)
    vllm_flags.add_vllm_flags(parser)


def run(args: argparse.Namespace) -> int:
    recover_model(args)
    vllm_flags.translate(args)
    options = read_backend_options(args)
    if options.data_parallel_size > 1:
        raise SetupError(
            "a backend is one replica, so --data-parallel-size is for `tokenwire serve`: "
            "start a `tokenwire backend` for each replica, and give each to the frontend's --backend"
        )
    log_notes(args.notes, options, "backend")
    return run_rank(options)


def is_follower() -> bool:
    """torchrun runs one command on every rank, and only rank 0 serves."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0"


def run_rank(options: BackendOptions) -> int:
    logs.configure(options, f"backend{options.data_parallel_rank}" if options.data_parallel_size > 1 else "backend")
    # While the model loads there are no requests to drain, so exit at once. PID 1 ignores SIGTERM without a handler.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    gc.disable()  # importing torch creates a million long-lived objects, which the collector would scan in vain
    if is_follower():
        from tokenwire_backend.build import run_follower

        run_follower(options)
        return 0

    if options.socket_dir is None:
        # Report a port in use before loading. The ports stay closed meanwhile, so that probes fail and do not hang.
        with (
            network.listen(options.host, options.port, "--port"),
            network.listen(options.host, options.grpc_port, "--grpc-port"),
        ):
            pass
    log.info("Starting the engine: importing torch")
    from tokenwire_backend.server import main

    tracing.configure(options.otlp_traces_endpoint, "backend")
    try:
        return main.run(options)
    finally:
        tracing.shutdown()


def _run_as_child() -> int:
    settings = children.read_settings()
    options = restore_options(BackendOptions, settings["options"] | {"socket_dir": settings["socket_dir"]})
    if settings["processors"]:
        os.sched_setaffinity(0, settings["processors"])  # before any thread or rank starts, so that they inherit it

    def exit_now() -> None:
        # The frontend is gone, so there is nothing to drain. If it was killed, it left the socket folder behind.
        shutil.rmtree(settings["folder"], ignore_errors=True)
        tracing.shutdown()
        os._exit(0)

    children.on_parent_exit(exit_now)
    try:
        return run_rank(options)
    except SetupError as error:
        try:
            Path(settings["error_file"]).write_text(str(error), errors="backslashreplace")  # the parent prints it
        except OSError:
            print(f"tokenwire serve: error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(_run_as_child())
