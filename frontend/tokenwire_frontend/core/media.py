"""The bytes behind an image's URL. Nothing is fetched from a host that --allowed-media-domains does not list."""

import asyncio
import base64
from collections.abc import Sequence
from urllib.parse import unquote

import aiohttp
from yarl import URL

from tokenwire._common.images import MAX_IMAGE_BYTES, too_many_bytes
from tokenwire.errors import RequestError

_FETCH_SECONDS = 10
_MAX_REDIRECTS = 5


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str, field: str) -> bytes:
    """Takes either base64 alphabet, with or without padding and line breaks."""
    header, _, payload = url.partition(",")
    try:
        if header.lower().endswith("base64"):
            return base64.urlsafe_b64decode(unquote(payload) + "==")
    except ValueError:
        pass
    raise RequestError(f"{field} has a data: URL that is not of the form data:TYPE;base64,DATA", field=field)


async def fetch(url: str, allowed_hosts: Sequence[str], field: str) -> bytes:
    try:
        async with asyncio.timeout(_FETCH_SECONDS), aiohttp.ClientSession(auto_decompress=False) as session:
            target = URL(url)
            for _ in range(1 + _MAX_REDIRECTS):
                _check_allowed(target, allowed_hosts, field)
                async with session.get(
                    target, allow_redirects=False, headers={"accept-encoding": "identity"}
                ) as response:
                    if response.status // 100 != 3 or "location" not in response.headers:
                        return await _read_body(response, field)
                    target = target.join(URL(response.headers["location"]))
            problem = f"it redirects more than {_MAX_REDIRECTS} times"
    except TimeoutError:
        problem = f"it took more than {_FETCH_SECONDS} s"
    except (aiohttp.ClientError, ValueError) as error:
        problem = type(error).__name__
    raise _not_fetched(problem, field)


def _check_allowed(url: URL, allowed_hosts: Sequence[str], field: str) -> None:
    if url.scheme not in ("http", "https"):
        raise RequestError(f"{field} has an image whose URL does not start with data:, http: or https:", field=field)
    if url.host not in [host.lower() for host in allowed_hosts]:
        message = f"{field} has an image at {str(url.host)[:100]!r}, which --allowed-media-domains does not list"
        raise RequestError(f"{message}: send it as a data: URL", field=field)


async def _read_body(response: aiohttp.ClientResponse, field: str) -> bytes:
    if response.status != 200:
        raise _not_fetched(f"its server answered {response.status}", field)
    if (response.content_length or 0) > MAX_IMAGE_BYTES:
        raise too_many_bytes(field)
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MAX_IMAGE_BYTES:
            raise too_many_bytes(field)
    return bytes(body)


def _not_fetched(problem: str, field: str) -> RequestError:
    return RequestError(f"{field} has an image that could not be fetched: {problem}", field=field)
