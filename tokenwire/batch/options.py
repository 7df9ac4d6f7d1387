"""The flags of `tokenwire batch`."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from tokenwire._common.flags import flag

LastTurn = Literal["regenerate", "continue", "fail"]


@dataclass(frozen=True)
class RowOptions:
    """How a record becomes a row."""

    prompt_column: str | None = flag(None, "The column or key that holds the prompts", metavar="NAME")
    id_column: str | None = flag(None, "The column or key that holds the rows' ids", metavar="NAME")
    as_chat: bool = flag(False, "Send each text prompt as a user's message, through the chat template")
    last_turn: LastTurn = flag("regenerate", "What to do where a conversation ends on the assistant")

    def given(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        return {each.name: value for each in fields(RowOptions) if (value := getattr(self, each.name)) != each.default}


@dataclass(frozen=True)
class BatchOptions(RowOptions):
    output: str | None = flag(
        None, "The JSON Lines file to write, or to resume", metavar="FILE", aliases=["output_file"]
    )
    dry_run: bool = flag(False, "Check the data, show a rendered prompt, and stop")
    retry_failed: bool = flag(False, "When resuming, run the rows that have an error line again")
    request_model: str | None = flag(None, "The adapter or model name that every row asks for", metavar="NAME")
    seed: int | None = flag(None, "Each row's seed derives from this and its index")
    n: int | None = flag(None, "Replies for each row", low=1, high=2**31 - 1)
    logprobs: int | None = flag(
        None, "Save each token's logprob, and this many of the likeliest", low=0, high=2**31 - 1
    )
    return_token_ids: bool | None = flag(None, "Save the ids of the prompt and of each reply")
    priority: int | None = flag(None, "Above 0, yield to the server's other requests", low=-(2**31), high=2**31 - 1)
    concurrency: int = flag(512, "The most rows in flight; raise it for a fleet", low=1, high=65536)
    max_wait: float | None = flag(
        None,
        "Stop when the server has been away or full for this long (default: 900 for --server, once it has answered)",
        metavar="SECONDS",
        low=0,
    )
