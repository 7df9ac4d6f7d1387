"""Flags that decide how requests become prompts and how replies are read."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from tokenwire._common.flags import flag
from tokenwire.errors import SetupError
from tokenwire_frontend.formats.registry import REASONING_PARSER_NAMES, TOOL_PARSER_NAMES

# The choices come from the tables of formats, which a type checker cannot evaluate.
if TYPE_CHECKING:
    ToolParserName = str
    ReasoningParserName = str
else:
    ToolParserName = Literal["auto", "none", *TOOL_PARSER_NAMES]
    ReasoningParserName = Literal["auto", "none", *REASONING_PARSER_NAMES]

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class PromptOptions:
    served_model_name: tuple[str, ...] = flag(
        (), "Names that requests may give as `model`; replies have the first (default: MODEL)", metavar="NAME"
    )
    chat_template: str | None = flag(
        None, "A Jinja file, a template's text, or the name of one of the model's templates", metavar="TEMPLATE"
    )
    default_chat_template_kwargs: dict[str, Any] | None = flag(None, "Template variables that a request may override")
    reasoning_effort_map: dict[str, Any] | None = flag(
        None, 'Replaces a request\'s reasoning effort with one that the template knows, as in {"xhigh": "high"}'
    )
    generation_config: str = flag(
        "auto", "Sampling defaults: auto for the model's, vllm for none, or a folder's", metavar="auto|vllm|FOLDER"
    )
    override_generation_config: dict[str, Any] | None = flag(
        None, "Sampling defaults that replace those; its max_new_tokens limits every reply"
    )
    tool_call_parser: ToolParserName = flag(
        "auto", "The format of tool calls in replies; auto reads it from the template", unset=("",)
    )
    enable_auto_tool_choice: bool = flag(True, "Let the model decide whether to call tools; if off, requests must")
    reasoning_parser: ReasoningParserName = flag(
        "auto", "The markers around reasoning in replies; auto reads them from the template", unset=("",)
    )
    allow_control_tokens: bool = flag(
        False, "Let the text of a control token in any message become that token, as transformers does"
    )
    enable_prompt_token_ids: bool = flag(
        False, "Let a chat bring its prompt as token ids, which bypass the chat template"
    )
    strict_requests: bool = flag(False, "Refuse any request of which a part would be adapted or left out")
    max_messages: int = flag(20_000, "The most messages in a conversation", low=1)
    max_images: int = flag(64, "The most images in a conversation", low=0)
    allowed_media_domains: tuple[str, ...] = flag((), "Hosts that images may be fetched from", metavar="HOST")
    max_n: int = flag(128, "The most choices that a request may ask for", low=1)
    max_logprobs: int = flag(20, "The most alternatives that a request may ask for at each token; -1 for 1024", low=-1)
    max_stop_strings: int = flag(64, "The most stop strings in a request", low=0)
    max_schema_bytes: int = flag(1 << 20, "The largest schema or grammar, and the most for all tools together", low=1)
    max_tokenize_tokens: int | None = flag(
        None, "The most tokens to tokenize, detokenize or count; by default about a million", low=1, unset=("0", "-1")
    )

    def __post_init__(self) -> None:
        for effort, replacement in (self.reasoning_effort_map or {}).items():
            if effort not in _EFFORTS:
                raise SetupError(f"--reasoning-effort-map has {effort!r}, but the efforts are {', '.join(_EFFORTS)}")
            if not replacement or not isinstance(replacement, str):
                raise SetupError(f"--reasoning-effort-map must map {effort} to a name, not to {replacement!r}")
