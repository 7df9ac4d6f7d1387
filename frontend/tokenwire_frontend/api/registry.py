"""The table of APIs. An HTTP request belongs to the first whose `paths` match, and OpenAI's match any."""

from tokenwire_frontend.api.admin import ADMIN
from tokenwire_frontend.api.anthropic import ANTHROPIC
from tokenwire_frontend.api.grpc import GRPC
from tokenwire_frontend.api.kserve import KSERVE
from tokenwire_frontend.api.openai import OPENAI
from tokenwire_frontend.api.protocol import ApiProtocol
from tokenwire_frontend.api.render import RENDER
from tokenwire_frontend.api.responses import RESPONSES
from tokenwire_frontend.api.retrieval import RETRIEVAL
from tokenwire_frontend.options import FrontendOptions

PROTOCOLS: tuple[ApiProtocol, ...] = (
    GRPC,
    ADMIN,
    KSERVE,
    ANTHROPIC,
    RESPONSES,
    RENDER,
    RETRIEVAL,
    OPENAI,
)


def enabled_protocols(options: FrontendOptions) -> list[ApiProtocol]:
    return [each for each in PROTOCOLS if options.enable_admin_api or not each.is_admin]
