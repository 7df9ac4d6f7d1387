"""The flags of `tokenwire bench`. The aliases are those of `vllm bench serve`."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from tokenwire._common.flags import flag
from tokenwire.errors import SetupError

Number = TypeVar("Number", int, float)

_CLIENTS = 8


@dataclass(frozen=True)
class LoadPattern:
    """With no rate it is a closed loop: each client sends its next request when its last has ended."""

    concurrency: int | None
    rate: float | None

    def __str__(self) -> str:
        if self.rate is None:
            return f"{self.concurrency} client{'' if self.concurrency == 1 else 's'}"
        return f"{self.rate:g} req/s" + (f", at most {self.concurrency}" if self.concurrency else "")


@dataclass(frozen=True)
class BenchOptions:
    url: str | None = flag(None, "An OpenAI-style server, in place of --server", metavar="URL", aliases=["base_url"])
    request_model: str | None = flag(
        None, "The model to ask for; by default the server's first", metavar="NAME", aliases=["model"]
    )
    num_prompts: int = flag(64, "Requests in each run", low=1, high=1_000_000)
    max_concurrency: tuple[str, ...] = flag(
        (), f"Clients in a closed loop (default: {_CLIENTS}); several values give a run each", metavar="N"
    )
    request_rate: tuple[str, ...] = flag((), "Poisson arrivals a second; several values give a run each", metavar="X")
    dataset: str | None = flag(
        None, "Take prompts from anything that `batch` reads", metavar="PATH", aliases=["dataset_path"]
    )
    input_len: int | None = flag(
        None, "A synthetic prompt's own tokens (default: 128)", aliases=["random_input_len"], low=1, high=10_000_000
    )
    prefix_len: int | None = flag(
        None, "Tokens before those, which all prompts share", aliases=["random_prefix_len"], low=0, high=10_000_000
    )
    prompt_form: Literal["ids", "text", "chat"] | None = flag(
        None, "Send synthetic prompts as token ids (the default), as words, or as a user's message"
    )
    output_len: int = flag(
        64, "The most tokens in a reply", aliases=["random_output_len", "max_tokens"], low=1, high=2**31 - 1
    )
    seed: int | None = flag(None, "Seeds prompts and arrivals; by default a new one, so that no cache has the prompts")
    num_warmups: int = flag(1, "Requests to send first, which are not counted", low=0, high=1_000_000)
    timeout: float = flag(600.0, "A request that takes longer has failed", metavar="SECONDS", low=0.001, high=1e6)
    output: str | None = flag(None, "Write the results as JSON; - is standard output", metavar="FILE")
    plot: str | None = flag(None, "Draw the results in a .png, .svg or .pdf file", metavar="FILE")

    def loads(self) -> list[LoadPattern]:
        rates = [None if math.isinf(rate) else rate for rate in _positive("--request-rate", self.request_rate, float)]
        limits: list[int | None] = [*_positive("--max-concurrency", self.max_concurrency, int)]
        # An infinite rate with no limit sends every request at once.
        default = self.num_prompts if rates else _CLIENTS
        return [
            LoadPattern(limit or (None if rate else default), rate)
            for limit, rate in itertools.product(limits or [None], rates or [None])
        ]


def _positive(name: str, words: tuple[str, ...], kind: Callable[[str], Number]) -> list[Number]:
    try:
        numbers = [kind(part) for word in words for part in word.split(",")]
        if all(number > 0 for number in numbers):
            return numbers
    except ValueError:
        pass
    raise SetupError(f"{name} takes {'whole ' if kind is int else ''}numbers above 0, not {' '.join(words)!r}")
