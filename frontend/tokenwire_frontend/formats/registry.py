"""The tables of formats. A chat template gets the first entry that matches it."""

import re
from collections.abc import Callable

from tokenwire_frontend.formats.base import ReasoningFormat, ToolFormat
from tokenwire_frontend.formats.deepseek import DeepSeekV3Format, DeepSeekV31Format
from tokenwire_frontend.formats.deepseek_dsml import DeepSeekV4Format, DeepSeekV32Format
from tokenwire_frontend.formats.gemma4 import GEMMA4_THOUGHT, Gemma4Format
from tokenwire_frontend.formats.glm import Glm45Format, Glm47Format
from tokenwire_frontend.formats.harmony import HARMONY_CHANNELS, HarmonyFormat
from tokenwire_frontend.formats.hermes import HermesFormat
from tokenwire_frontend.formats.kimi import KimiFormat
from tokenwire_frontend.formats.llama import LlamaJsonFormat
from tokenwire_frontend.formats.minimax import MiniMaxFormat
from tokenwire_frontend.formats.mistral import MISTRAL_THINK, MistralListFormat, MistralNamedFormat
from tokenwire_frontend.formats.pythonic import Lfm2Format, Olmo3Format, PythonicFormat
from tokenwire_frontend.formats.qwen_xml import SEED_THINK, QwenXmlFormat, SeedFormat
from tokenwire_frontend.formats.think import THINK, THINK_AS_TEXT

TOOL_FORMATS: tuple[ToolFormat, ...] = (
    HermesFormat(),
    MistralListFormat(),
    MistralNamedFormat(),
    QwenXmlFormat(),
    SeedFormat(),
    Glm45Format(),
    Glm47Format(),
    MiniMaxFormat(),
    DeepSeekV3Format(),
    DeepSeekV31Format(),
    DeepSeekV32Format(),
    DeepSeekV4Format(),
    KimiFormat(),
    HarmonyFormat(),
    Gemma4Format(),
    Lfm2Format(),
    Olmo3Format(),
    PythonicFormat(),
    LlamaJsonFormat(),
)
REASONING_FORMATS: tuple[ReasoningFormat, ...] = (
    HARMONY_CHANNELS,
    GEMMA4_THOUGHT,
    SEED_THINK,
    THINK,
    THINK_AS_TEXT,
    MISTRAL_THINK,
)

FALLBACK_TOOL_FORMAT = LlamaJsonFormat()
"""Plain JSON, which a grammar can force on a model whose own format is unknown."""

TOOL_PARSER_NAMES = sorted({name for each in TOOL_FORMATS for name in each.names})
REASONING_PARSER_NAMES = sorted({name for each in REASONING_FORMATS for name in each.names})


def detect_tool_format(rendered_call: str, rendered_constants: str) -> ToolFormat | None:
    """Takes a template's renderings of a call to `probecall`: one with a string argument, one with true and null."""
    found = next((each for each in TOOL_FORMATS if re.search(each.signature, rendered_call)), None)
    return found and found.fitted_to(rendered_constants)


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
