"""The table of APIs. An HTTP request belongs to the first whose `paths` match, and OpenAI's match any."""

from tokenwire_frontend.api.anthropic import ANTHROPIC
from tokenwire_frontend.api.grpc import GRPC
from tokenwire_frontend.api.kserve import KSERVE
from tokenwire_frontend.api.openai import OPENAI
from tokenwire_frontend.api.protocol import ApiProtocol
from tokenwire_frontend.api.render import RENDER
from tokenwire_frontend.api.responses import RESPONSES

PROTOCOLS: tuple[ApiProtocol, ...] = (
    GRPC,
    KSERVE,
    ANTHROPIC,
    RESPONSES,
    RENDER,
    OPENAI,
)
