"""Checks the flags for moving blocks, before any model is loaded."""

import importlib.util
from typing import Annotated, Literal

import msgspec

from tokenwire._common.service_options import DEFAULT_TRANSFER_PORT
from tokenwire.errors import SetupError
from tokenwire_backend.cache.spec import CPU_PAGE_TOKENS
from tokenwire_backend.options import BackendOptions

_Count = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
_NIXL_PACKAGES = ("nixl", "nixl_cu13", "nixl_cu12")  # the first picks one of the others, which also work alone


class EventsConfig(msgspec.Struct, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] | None = None
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: _Count = 10_000
    hwm: _Count = 100_000
    max_queue_size: _Count = 100_000
    encoding: Literal["array", "map"] = "array"


def check_block_flags(options: BackendOptions) -> None:
    if not options.enable_prefix_caching and (flag := _flag_that_moves_blocks(options)):
        raise SetupError(f"{flag} works through the prefix cache: leave out --no-enable-prefix-caching")
    events_config(options)
    if options.kv_transfer_host and options.kv_transfer_port is None and options.role != "prefill":
        raise SetupError("--kv-transfer-host names a server that offers its blocks: add --role prefill")
    if options.kv_transfer == "nixl":
        nixl_package()


def blocks_can_move(options: BackendOptions, kernels: str, *, is_encoder: bool) -> bool:
    """If they cannot, any flag that needs them to is refused."""
    if is_encoder:
        obstacle = "an encoder keeps no cache"
    elif kernels == "cpu" and options.block_size < CPU_PAGE_TOKENS:
        obstacle = f"on a CPU it needs a --block-size of at least {CPU_PAGE_TOKENS}"
    else:
        return options.enable_prefix_caching
    if flag := _flag_that_moves_blocks(options):
        raise SetupError(f"{flag} cannot be used: {obstacle}")
    return False


def _flag_that_moves_blocks(options: BackendOptions) -> str | None:
    given = {
        "--kv-offloading-size": options.kv_offloading_size,
        "--kv-cache-dir": options.kv_cache_dir,
        "--role": options.role != "both",
        "--kv-transfer-port": options.kv_transfer_port is not None,
        "--kv-transfer": options.kv_transfer != "grpc",
    }
    return next((flag for flag, value in given.items() if value), None)


def transfer_port(options: BackendOptions) -> int | None:
    """The port that it opens for its blocks alone, if any. Outside `serve`, its gRPC port offers them anyway."""
    port = options.kv_transfer_port
    needs_one = options.role == "prefill" and (options.socket_dir or options.kv_transfer_host)
    if options.role == "decode" or (port is None and not needs_one):
        return None
    port = DEFAULT_TRANSFER_PORT if port is None else port
    return port and port + options.data_parallel_rank


def events_config(options: BackendOptions) -> EventsConfig | None:
    try:
        config = msgspec.convert(options.kv_events_config or {}, EventsConfig, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"--kv-events-config is not valid: {error}") from None
    return config if config.enable_kv_cache_events and config.publisher != "null" else None


def nixl_package() -> str:
    for package in _NIXL_PACKAGES:
        if importlib.util.find_spec(package):
            return package
    raise SetupError("--kv-transfer nixl needs the extra: pip install 'tokenwire[nixl]'")
