"""kv_transfer_params, which a router passes from the server that reads a prompt to the one that answers it."""

from urllib.parse import urlsplit

from tokenwire._common.notes import NoteKind
from tokenwire.backend.v1 import engine_pb2
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.routing.link import BackendLink
from tokenwire_frontend.routing.pool import BackendPool

_FIELD = "kv_transfer_params"


async def read_transfer_params(request: pb.GenerateRequest, pool: BackendPool) -> engine_pb2.Peer | None:
    """The peer to pull the prompt's blocks from. What cannot be honoured is added to the request's notes."""
    params, peer, problems = request.kv_transfer_params, None, []
    if params.do_remote_decode and pool.ready and not any(map(transfer_params_of, pool.ready)):
        problems.append("do_remote_decode is left out: this server offers no blocks, unless it has --role prefill")
    if params.do_remote_prefill and not (peer := await pool.peers.find(params.remote_host, params.remote_port)):
        problems.append(
            "remote_host is left out: it and its port are not in --kv-peers, so the prompt is computed here"
        )
    request.notes.extend(
        pb.Note(kind=NoteKind.IGNORED_FIELD, field=_FIELD, message=f"{_FIELD}.{each}") for each in problems
    )
    return peer


def transfer_params_of(link: BackendLink) -> pb.KvTransferParams | None:
    """What lets another server pull this backend's blocks, if one can."""
    host, port = link.engine.transfer_host, link.engine.transfer_port
    if not port and link.engine.cache_identity and not link.is_local:
        address = urlsplit(f"//{link.address}")
        host, port = address.hostname or "", address.port or 0
    return pb.KvTransferParams(do_remote_prefill=True, remote_host=host, remote_port=port) if port else None
