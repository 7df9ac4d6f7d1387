"""Flags that decide how requests become prompts and how replies are read."""

from dataclasses import dataclass
from typing import Literal

from tokenwire._common.flags import flag


@dataclass(frozen=True)
class PromptOptions:
    served_model_name: tuple[str, ...] = flag(
        (), "Names that requests may give as `model`; replies have the first (default: MODEL)", metavar="NAME"
    )
    chat_template: str | None = flag(
        None, "A Jinja file, a template's text, or the name of one of the model's templates", metavar="TEMPLATE"
    )
    tool_call_parser: Literal["auto", "none", "hermes", "llama3_json", "mistral"] = flag(
        "auto", "The format of tool calls in replies; auto reads it from the template"
    )
    enable_auto_tool_choice: bool = flag(True, "Let the model decide whether to call tools; if off, requests must")
    reasoning_parser: Literal["auto", "none", "deepseek_r1", "qwen3", "mistral"] = flag(
        "auto", "The markers around reasoning in replies; auto reads them from the template"
    )
    allow_control_tokens: bool = flag(
        False, "Let the text of a control token in any message become that token, as transformers does"
    )
    max_messages: int = flag(20_000, "The most messages in a conversation", low=1)
    max_n: int = flag(128, "The most choices that a request may ask for", low=1)
    max_logprobs: int = flag(20, "The most alternatives that a request may ask for at each token", low=0)
    max_stop_strings: int = flag(64, "The most stop strings in a request", low=0)
    max_schema_bytes: int = flag(1 << 20, "The largest schema or grammar, and the most for all tools together", low=1)
