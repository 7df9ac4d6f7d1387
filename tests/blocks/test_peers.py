"""Which addresses a request's kv_transfer_params may name. Nothing is dialled here."""

import pytest

from tokenwire.errors import SetupError
from tokenwire_frontend.options import FrontendOptions
from tokenwire_frontend.routing.peers import KnownPeers


@pytest.mark.parametrize(
    ("given", "host", "port", "found"),
    [
        ((), "127.0.0.1", 50053, "127.0.0.1:50053"),
        ((), "::1", 50053, "[::1]:50053"),
        ((), "127.0.0.1", 8000, None),
        ((), "192.0.2.1", 50053, None),
        ((), "", 0, None),
        (("192.0.2.0/24",), "192.0.2.9", 50053, "192.0.2.9:50053"),
        (("192.0.2.0/24",), "127.0.0.1", 50053, None),
        (("192.0.2.0/24",), "192.0.2.9.example", 50053, None),
        (("192.0.2.0/24",), "unix:/run/some.sock", 50053, None),
        (("192.0.2.0/24",), "192.0.2.9,198.51.100.1", 50053, None),
        (("192.0.2.7,192.0.2.1:7000-7003",), "192.0.2.1", 7003, "192.0.2.1:7003"),
        (("192.0.2.1:7000-7003",), "192.0.2.1", 7004, None),
        (("2001:db8::/32",), "[2001:DB8::5]", 50053, "[2001:db8::5]:50053"),
        (("[2001:db8::/32]:7000",), "2001:db8::5%x/y", 7000, None),
        (("LocalHost",), "localhost", 50053, "localhost:50053"),
        (("localhost",), "127.0.0.1", 50053, "127.0.0.1:50053"),
        (("localhost",), "127.0.0.2", 50053, None),
    ],
)
async def test_only_the_fleet_is_found(given, host, port, found):
    peer = await KnownPeers(FrontendOptions(kv_peers=given), {}).find(host, port)
    assert (peer.address if peer else None) == found


@pytest.mark.parametrize("given", ["*", "192.0.2.0/33", "host:0", "host:9-8", "host:70000", "http://host", "a..b"])
def test_a_malformed_peer_is_named(given):
    with pytest.raises(SetupError, match="--kv-peers takes"):
        KnownPeers(FrontendOptions(kv_peers=(given,)), {})
