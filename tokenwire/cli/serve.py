"""`tokenwire serve`: this process is the frontend, and the backends are its children.

Run as a module, it is the private server that `tokenwire batch --model` starts.
"""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tokenwire._common import children
from tokenwire._common.flags import add_flags, read_flags, restore_options
from tokenwire.cli import vllm_flags
from tokenwire.cli.backend import is_follower, run_rank
from tokenwire.cli.command_line import log_notes
from tokenwire.cli.frontend import exit_on_sigterm, resolve_options, socket_folder
from tokenwire.cli.model_arguments import add_model_arguments, read_backend_options, recover_model
from tokenwire.cli.replicas import plan_shares
from tokenwire.errors import SetupError
from tokenwire_backend.options import BackendOptions
from tokenwire_frontend.options import FrontendOptions
from tokenwire_frontend.process.replica import Replica, link_address

# The link is a private Unix socket: it needs no discovery and no certificates. The backend's own are for its peers.
_NO_TLS: dict[str, Any] = {"link_certfile": None, "link_keyfile": None, "link_ca_certs": None}
_LINK_FLAGS = ("backend", "predictor_host", "discovery_interval", *_NO_TLS)


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_flags(parser, FrontendOptions, skip=_LINK_FLAGS)
    add_flags(parser, BackendOptions)
    vllm_flags.add_vllm_flags(parser)


def run(args: argparse.Namespace) -> int:
    frontend, backend = read_options(args)
    return run_rank(backend) if is_follower() else _serve(frontend, backend)


def read_options(args: argparse.Namespace) -> tuple[FrontendOptions, BackendOptions]:
    """Also logs the notes on the flags."""
    recover_model(args)
    vllm_flags.translate(args)
    backend, frontend = read_backend_options(args), read_flags(args, FrontendOptions)
    log_notes(args.notes, frontend, "frontend")
    return frontend, backend


@contextlib.contextmanager
def private_server(frontend: FrontendOptions, backend: BackendOptions) -> Iterator[str]:
    """Runs a server on free loopback ports, and yields its gRPC address once it is ready. It ends with this process."""
    frontend = dataclasses.replace(
        frontend,
        host="127.0.0.1",
        port=0,
        grpc_port=0,
        api_key=(),
        enable_admin_api=False,
        admin_api_key=(),
        ssl_certfile=None,
        ssl_keyfile=None,
        ssl_ca_certs=None,
        ssl_cert_reqs=None,
        enable_ssl_refresh=False,
        allowed_origins=(),
        disable_log_requests=not frontend.enable_log_requests,
    )
    settings = {"frontend": dataclasses.asdict(frontend), "backend": dataclasses.asdict(backend)}
    server = children.Child("tokenwire.cli.serve", settings, capture_stdout=True)
    try:
        assert server.process.stdout is not None
        with server.process.stdout as stdout:
            address = stdout.readline().decode().strip()
        if not address:
            raise SetupError("the model's server did not start, for the reason given above")
        yield address
    finally:
        server.stop(timeout=10)


def _serve(frontend: FrontendOptions, backend: BackendOptions, announce: Callable[[str], None] | None = None) -> int:
    exit_on_sigterm()
    frontend = resolve_options(frontend)
    # The frontend adds vLLM's series for both sides, since it knows the served name.
    shares = plan_shares(dataclasses.replace(backend, vllm_metrics=False, metrics_model_name=None))
    replicas: list[Replica] = []
    with socket_folder() as folder:
        try:
            for index, share in enumerate(shares):
                settings = {"options": dataclasses.asdict(share.options), "processors": share.processors}
                replicas.append(Replica(index, folder, settings, share.env))
            addresses = tuple(link_address(replica.public_folder) for replica in replicas)
            frontend = dataclasses.replace(frontend, backend=addresses, predictor_host=None, **_NO_TLS)
            from tokenwire_frontend.process import worker
            from tokenwire_frontend.process.group import WorkerGroup

            group = WorkerGroup(workers=frontend.workers, folder=folder, backends=len(replicas))
            return worker.run(frontend, group, replicas, is_child=announce is not None, announce=announce)
        finally:
            for replica in replicas:
                replica.child.request_exit()
            for replica in replicas:
                replica.child.stop()


def _run_as_private_server() -> int:
    settings = children.read_settings()
    frontend = restore_options(FrontendOptions, settings["frontend"])
    backend = restore_options(BackendOptions, settings["backend"])
    try:
        return _serve(frontend, backend, lambda address: print(address, flush=True))
    except SetupError as error:
        print(f"tokenwire serve: error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(_run_as_private_server())
