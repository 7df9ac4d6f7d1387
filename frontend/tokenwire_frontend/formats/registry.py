"""The tables of formats. A chat template gets the first entry that matches it."""

import re
from collections.abc import Callable

from tokenwire_frontend.formats.base import ReasoningFormat, ToolFormat
from tokenwire_frontend.formats.hermes import HermesFormat
from tokenwire_frontend.formats.llama import LlamaJsonFormat
from tokenwire_frontend.formats.mistral import MISTRAL_THINK, MistralListFormat, MistralNamedFormat
from tokenwire_frontend.formats.think import THINK

TOOL_FORMATS: tuple[ToolFormat, ...] = (
    HermesFormat(),
    MistralListFormat(),
    MistralNamedFormat(),
    LlamaJsonFormat(),
)
REASONING_FORMATS: tuple[ReasoningFormat, ...] = (
    THINK,
    MISTRAL_THINK,
)

FALLBACK_TOOL_FORMAT = LlamaJsonFormat()
"""Plain JSON, which a grammar can force on a model whose own format is unknown."""

TOOL_PARSER_NAMES = sorted({name for each in TOOL_FORMATS for name in each.names})
REASONING_PARSER_NAMES = sorted({name for each in REASONING_FORMATS for name in each.names})


def detect_tool_format(rendered_call: str) -> ToolFormat | None:
    return next((each for each in TOOL_FORMATS if re.search(each.signature, rendered_call)), None)


def detect_reasoning_format(template_text: str) -> ReasoningFormat | None:
    return next((each for each in REASONING_FORMATS if each.is_used_by(template_text)), None)


def choose_tool_format(flag: str, detected: ToolFormat | None, has_token: Callable[[str], bool]) -> ToolFormat | None:
    """`flag` is the value of --tool-call-parser, and `detected` is the template's format."""
    if flag == "auto" or (detected and flag in detected.names):
        return detected
    return next((each for each in TOOL_FORMATS if flag in each.names and each.fits_tokenizer(has_token)), None)


def choose_reasoning_format(flag: str, detected: ReasoningFormat | None) -> ReasoningFormat | None:
    """`flag` is the value of --reasoning-parser, and `detected` is the template's format."""
    return detected if flag == "auto" else next((each for each in REASONING_FORMATS if flag in each.names), None)
