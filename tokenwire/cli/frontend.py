"""`tokenwire frontend`. Run as a module, it is one of the extra processes of --workers."""

import argparse
import contextlib
import dataclasses
import os
import shutil
import signal
import ssl
import sys
import tempfile
from collections.abc import Iterator

from tokenwire._common import children, network
from tokenwire._common.flags import add_flags, read_flags, restore_options
from tokenwire.cli import vllm_flags
from tokenwire.cli.command_line import log_notes
from tokenwire.errors import SetupError
from tokenwire_frontend.options import FrontendOptions
from tokenwire_frontend.prompt import templates
from tokenwire_frontend.prompt.conversation import RESERVED_VARIABLES
from tokenwire_frontend.prompt.generation_config import GenerationDefaults

# A Unix socket's path is limited to about 100 bytes.
_LONGEST_TEMPORARY_FOLDER = 60


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, FrontendOptions)
    for name in ("--model-id", "--model-dir"):
        parser.add_argument(name, metavar="MODEL", help="KServe may pass this; the model's files come from the backend")
    vllm_flags.add_vllm_flags(parser)


def run(args: argparse.Namespace) -> int:
    exit_on_sigterm()
    vllm_flags.translate(args)
    options = resolve_options(read_flags(args, FrontendOptions))
    log_notes(args.notes, options, "frontend")
    if args.model_id or args.model_dir:
        print("tokenwire frontend: the backend decides the model, not --model_id or --model_dir", file=sys.stderr)
    from tokenwire_frontend.process import worker
    from tokenwire_frontend.process.group import WorkerGroup

    with socket_folder() if options.workers > 1 else contextlib.nullcontext("") as folder:
        return worker.run(options, WorkerGroup(workers=options.workers, folder=folder))


def exit_on_sigterm() -> None:
    """Makes SIGTERM raise SystemExit during start-up, so that child processes and temporary folders are cleaned up."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def check_options(options: FrontendOptions) -> None:
    """Refuses flags that are wrong whatever the model. It opens no port."""
    if options.enable_log_requests and options.disable_log_requests:
        raise SetupError("choose one of --enable-log-requests and --disable-log-requests")
    for flag, keys in (("--api-key", options.api_key), ("--admin-api-key", options.admin_api_key)):
        if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in keys):
            raise SetupError(f"{flag} must be printable ASCII, not empty, and without space around it")
    if options.admin_api_key and not options.enable_admin_api:
        raise SetupError("--admin-api-key needs --enable-admin-api")
    if options.port == options.grpc_port != 0:
        raise SetupError(f"--port and --grpc-port are both {options.port}: give each its own")
    if options.chat_template:
        templates.read_flag(options.chat_template)
    network.read_tls("--ssl", options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs)
    if options.ssl_cert_reqs == ssl.CERT_OPTIONAL:
        raise SetupError(
            "--ssl-cert-reqs 1 cannot be served: use 2 to require a client certificate, or 0 to ask for none"
        )
    if options.ssl_cert_reqs == ssl.CERT_REQUIRED and not options.ssl_ca_certs:
        raise SetupError("--ssl-cert-reqs 2 needs --ssl-ca-certs, the authority that signs clients' certificates")
    if options.enable_ssl_refresh and not options.ssl_certfile:
        raise SetupError("--enable-ssl-refresh needs --ssl-certfile")
    GenerationDefaults({}, options)
    if reserved := set(options.default_chat_template_kwargs or ()).intersection(RESERVED_VARIABLES):
        raise SetupError(f"--default-chat-template-kwargs cannot set {min(reserved)}: the name is reserved")


def resolve_options(options: FrontendOptions) -> FrontendOptions:
    """Validates the flags and ports before the slow part of start-up, and fills in the values that they imply."""
    check_options(options)
    if options.ssl_cert_reqs == ssl.CERT_NONE:
        options = dataclasses.replace(options, ssl_ca_certs=None)
    with (
        network.listen(options.host, options.port, "--port") as http,
        network.listen(options.host, options.grpc_port, "--grpc-port") as rpc,
    ):
        # All workers bind the same ports, so port 0 is resolved once, here.
        if options.workers > 1:
            options = dataclasses.replace(options, port=http.getsockname()[1], grpc_port=rpc.getsockname()[1])
    if options.model_name:
        names = dict.fromkeys((options.model_name, *options.served_model_name))
        options = dataclasses.replace(options, served_model_name=tuple(names))
    return options


@contextlib.contextmanager
def socket_folder() -> Iterator[str]:
    """A temporary folder for Unix sockets, which only this user can open."""
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="tokenwire-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield folder


def _run_as_worker() -> int:
    parent, settings = os.getppid(), children.read_settings()
    from tokenwire_frontend.process import worker
    from tokenwire_frontend.process.group import WorkerGroup

    options = restore_options(FrontendOptions, settings["options"])
    try:
        return worker.run(options, WorkerGroup(**settings["group"]), is_child=True)
    except SetupError as error:
        print(f"tokenwire frontend: error: {error}", file=sys.stderr)
        return 2
    finally:
        if os.getppid() != parent:
            shutil.rmtree(settings["group"]["folder"], ignore_errors=True)


if __name__ == "__main__":
    sys.exit(_run_as_worker())
