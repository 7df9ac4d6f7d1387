"""Joins a backend to its peers: it offers its blocks to them, and can pull theirs."""

import ipaddress
import logging
import socket

import grpc

from tokenwire._common import network
from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire.backend.v1 import engine_pb2_grpc
from tokenwire.errors import SetupError
from tokenwire_backend.options import BackendOptions
from tokenwire_backend.server.blocks.mover import BlockMover
from tokenwire_backend.server.blocks.nixl_staging import NixlStaging
from tokenwire_backend.server.blocks.settings import transfer_port
from tokenwire_backend.server.blocks.transfer import MAX_PULL_BYTES, BlockClient, BlockServicer

log = logging.getLogger(__name__)


def join_peers(
    mover: BlockMover, link: grpc.aio.Server, info: pb.EngineInfo, options: BackendOptions, tls: network.Tls | None
) -> grpc.aio.Server | None:
    """Blocks may get a server of their own, as under `serve`, whose link is private. It is named in `info`."""
    nixl = NixlStaging(mover.entries.max_batch_bytes) if options.kv_transfer == "nixl" else None
    mover.peers, servicer = BlockClient(tls, nixl), BlockServicer(mover, nixl)
    engine_pb2_grpc.add_BlockServiceServicer_to_server(servicer, link)
    if (port := transfer_port(options)) is None:
        return None
    server = network.grpc_server(max_message_bytes=MAX_PULL_BYTES)
    engine_pb2_grpc.add_BlockServiceServicer_to_server(servicer, server)
    info.transfer_port = network.bind_grpc(server, options.host, port, "--kv-transfer-port", tls)
    info.transfer_host = options.kv_transfer_host or _own_address(options.host)
    address = network.host_port(info.transfer_host, info.transfer_port)
    log.info("Offering blocks at %s over %s%s", address, options.kv_transfer, " with mutual TLS" * bool(tls))
    return server


def _own_address(host: str) -> str:
    """In a pod, the host's name resolves to the pod's address."""
    try:
        if ipaddress.ip_address(address := _resolve(host.strip("[]") or "0.0.0.0")).is_unspecified:
            address = _resolve(socket.gethostname())
    except OSError:
        raise SetupError("this machine's name has no address: give the one for peers with --kv-transfer-host") from None
    return address


def _resolve(name: str) -> str:
    return str(min(socket.getaddrinfo(name, None), key=lambda entry: entry[0] != socket.AF_INET)[4][0])
