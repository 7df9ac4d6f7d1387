"""The table of APIs. An HTTP request belongs to the first whose `paths` match, and OpenAI's match any."""

from tokenwire_frontend.api.grpc import GRPC
from tokenwire_frontend.api.kserve import KSERVE
from tokenwire_frontend.api.openai import OPENAI
from tokenwire_frontend.api.protocol import ApiProtocol

PROTOCOLS: tuple[ApiProtocol, ...] = (
    GRPC,
    KSERVE,
    OPENAI,
)
