"""The flags of `tokenwire bench`. The aliases are those of `vllm bench serve`."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from tokenwire._common.flags import flag
from tokenwire.bench.trace_file import MAX_REQUESTS
from tokenwire.errors import SetupError

Number = TypeVar("Number", int, float)

_CLIENTS = 8
_NUM_PROMPTS = 64
_OUTPUT_LEN = 64


@dataclass(frozen=True)
class LoadPattern:
    """With no rate and no trace it is a closed loop: each client sends its next request when its last has ended."""

    concurrency: int | None
    rate: float | None
    follows_trace: bool = False

    def __str__(self) -> str:
        cap = f", at most {self.concurrency}" if self.concurrency else ""
        if self.follows_trace:
            return f"trace{cap}"
        if self.rate is None:
            return f"{self.concurrency} client{'' if self.concurrency == 1 else 's'}"
        return f"{self.rate:g} req/s{cap}"


@dataclass(frozen=True)
class BenchOptions:
    url: str | None = flag(None, "An OpenAI-style server, in place of --server", metavar="URL", aliases=["base_url"])
    request_model: str | None = flag(
        None, "The model to ask for; by default the server's first", metavar="NAME", aliases=["model"]
    )
    num_prompts: int | None = flag(
        None, f"Requests in each run (default: {_NUM_PROMPTS}, or all of a trace)", low=1, high=MAX_REQUESTS
    )
    max_concurrency: tuple[str, ...] = flag(
        (), f"Clients in a closed loop (default: {_CLIENTS}); several values give a run each", metavar="N"
    )
    request_rate: tuple[str, ...] = flag((), "Poisson arrivals a second; several values give a run each", metavar="X")
    dataset: str | None = flag(
        None, "Take prompts from anything that `batch` reads", metavar="PATH", aliases=["dataset_path"]
    )
    trace: str | None = flag(None, "Replay the times and lengths of a Mooncake or an Azure trace", metavar="FILE")
    time_scale: float | None = flag(
        None, "Multiplies a trace's times: 2 is half as fast, and 0 is a closed loop (default: 1)", low=0, high=1e6
    )
    length_scale: float | None = flag(
        None, "Multiplies the lengths of a trace's prompts and replies (default: 1)", low=0.001, high=1000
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
    output_len: int | None = flag(
        None,
        f"The most tokens in a reply (default: {_OUTPUT_LEN}, or as in a trace)",
        aliases=["random_output_len", "max_tokens"],
        low=1,
        high=2**31 - 1,
    )
    seed: int | None = flag(None, "Seeds prompts and arrivals; by default a new one, so that no cache has the prompts")
    num_warmups: int = flag(1, "Requests to send first, which are not counted", low=0, high=1_000_000)
    timeout: float = flag(600.0, "A request that takes longer has failed", metavar="SECONDS", low=0.001, high=1e6)
    output: str | None = flag(None, "Write the results as JSON; - is standard output", metavar="FILE")
    plot: str | None = flag(None, "Draw the results in a .png, .svg or .pdf file", metavar="FILE")

    @property
    def requests_per_run(self) -> int:
        """Without a trace."""
        return self.num_prompts or _NUM_PROMPTS

    @property
    def max_tokens(self) -> int:
        """Without a trace."""
        return self.output_len or _OUTPUT_LEN

    def check(self) -> None:
        if self.dataset and (self.input_len or self.prefix_len or self.prompt_form):
            raise SetupError("--input-len, --prefix-len and --prompt-form are for synthetic prompts, not for --dataset")
        if self.trace and (self.dataset or self.input_len or self.prefix_len or self.request_rate):
            raise SetupError(
                "--trace gives the prompts and their times, so it takes no --dataset, --input-len, --prefix-len "
                "or --request-rate: use --length-scale and --time-scale"
            )
        if not self.trace and (self.time_scale is not None or self.length_scale is not None):
            raise SetupError("--time-scale and --length-scale need --trace")

    def loads(self) -> list[LoadPattern]:
        rates = [None if math.isinf(rate) else rate for rate in _positive("--request-rate", self.request_rate, float)]
        limits: list[int | None] = [*_positive("--max-concurrency", self.max_concurrency, int)]
        if self.trace and self.time_scale != 0:
            return [LoadPattern(limit, None, follows_trace=True) for limit in limits or [None]]
        # An infinite rate with no limit sends every request at once.
        default = self.requests_per_run if rates else _CLIENTS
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
