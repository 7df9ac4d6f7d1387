"""Fetching an image's URL, from a server on loopback."""

import asyncio
import contextlib

import pytest

from tokenwire._common.images import MAX_IMAGE_BYTES
from tokenwire.errors import RequestError
from tokenwire_frontend.core import media

LISTED = ["127.0.0.1"]


@pytest.fixture
async def site():
    """Its `paths` are those that it was asked for. /to/URL redirects, and /hops/N does so N times."""

    async def answer(reader, writer):
        path = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
        server.paths.append(path)
        _, kind, rest = f"{path}/".split("/", 2)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            if kind == "to" or (kind == "hops" and rest != "0/"):
                target = rest[:-1] if kind == "to" else f"/hops/{int(rest[:-1]) - 1}"
                writer.write(f"HTTP/1.0 307 Moved\r\nlocation: {target}\r\n\r\n".encode())
            elif kind == "large":  # with no length
                writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + bytes(int(rest[:-1])))
            elif kind == "announced":
                writer.write(f"HTTP/1.0 200 OK\r\ncontent-length: {rest[:-1]}\r\n\r\n".encode())
                await reader.read()
            elif kind == "cut":
                writer.write(b"HTTP/1.0 200 OK\r\ncontent-length: 9\r\n\r\nimage")
            elif kind == "silent":
                await reader.read()
            elif kind == "dripping":
                writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
                for _ in range(1000):
                    writer.write(b".")
                    await writer.drain()
                    await asyncio.sleep(0.01)
            else:
                writer.write(b"HTTP/1.0 200 OK\r\n\r\nimage")
            await writer.drain()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        server.paths, server.port = [], server.sockets[0].getsockname()[1]
        yield server


def fetch(site, path, hosts=LISTED):
    return media.fetch(f"http://127.0.0.1:{site.port}{path}", hosts, "messages[1].content")


def refused(problem):
    return pytest.raises(RequestError, match=rf"messages\[1\]\.content has an image .*{problem}")


async def test_nothing_is_fetched_by_default(site):
    with refused("--allowed-media-domains does not list"):
        await fetch(site, "/image", hosts=[])
    assert not site.paths


@pytest.mark.parametrize("start", ["http://localhost", "//localhost", "http://127.0.0.1@localhost"])
async def test_a_redirect_is_held_to_the_list(site, start):
    path = f"/to/{start}:{site.port}/image"
    with refused("'localhost', which --allowed-media-domains does not list"):
        await fetch(site, path)
    assert site.paths == [path]


async def test_five_redirects_are_followed_and_only_over_http(site, tmp_path):
    assert await fetch(site, "/hops/5") == b"image"
    with refused("more than 5 times"):
        await fetch(site, "/hops/6")
    with refused("does not start with"):
        await fetch(site, f"/to/{(tmp_path / 'image.png').as_uri()}")


async def test_size_is_limited_whether_or_not_it_is_announced(site):
    assert len(await fetch(site, f"/large/{MAX_IMAGE_BYTES}")) == MAX_IMAGE_BYTES
    for kind in ("large", "announced"):
        with refused("more than 24 MiB"):
            await fetch(site, f"/{kind}/{MAX_IMAGE_BYTES + 1}")


@pytest.mark.parametrize("path", ["/silent", "/dripping"])
async def test_the_whole_fetch_has_a_time_limit(site, monkeypatch, path):
    monkeypatch.setattr(media, "_FETCH_SECONDS", 0.2)
    with refused(r"took more than 0\.2 s"):
        await fetch(site, path)


async def test_a_body_that_is_cut_short_is_not_taken(site):
    with refused("could not be fetched"):
        await fetch(site, "/cut")
