"""A trace at the scale of one replay, and prompts that share what its requests shared."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenwire.batch.summary import count_of
from tokenwire.bench.trace_file import HASH_TOKENS, MAX_LENGTH, TraceRow
from tokenwire.errors import SetupError

Piece = TypeVar("Piece", int, str)

MAX_PROMPT_TOKENS = 250_000_000  # of a run, whose prompts are all in memory


@dataclass(frozen=True)
class Trace:
    rows: Sequence[TraceRow]
    time_scale: float = 1.0
    length_scale: float = 1.0
    max_output_len: int | None = None

    def __post_init__(self) -> None:
        if (total := sum(map(self.input_len, self.rows))) > MAX_PROMPT_TOKENS:
            raise SetupError(
                f"the trace has {total:,} prompt tokens, and a run holds at most {MAX_PROMPT_TOKENS:,}: "
                "lower --num-prompts or --length-scale"
            )
        if self._length(longest := max(self.rows, key=self._length)) > 2 * MAX_LENGTH:
            raise SetupError(f"the request on {longest.place} has over {2 * MAX_LENGTH:,} tokens: lower --length-scale")

    @property
    def block_len(self) -> int:
        """The tokens for one hash id. It is a whole number, so that equal ids start at equal positions."""
        return max(1, round(HASH_TOKENS * self.length_scale))

    def arrivals(self) -> list[float]:
        return [row.seconds * self.time_scale for row in self.rows]

    def input_len(self, row: TraceRow) -> int:
        if row.hash_ids:
            return math.ceil(row.input_len * self.block_len / HASH_TOKENS)
        return max(1, round(row.input_len * self.length_scale))

    def output_len(self, row: TraceRow) -> int:
        length = max(1, round(row.output_len * self.length_scale))
        return min(length, self.max_output_len or length)

    def prompts(self, pieces: Sequence[Piece], seed: str) -> Iterator[list[Piece]]:
        """Each block is drawn from `pieces`, which are tokens or words, by its id and the seed alone."""
        for index, row in enumerate(self.rows):
            prompt: list[Piece] = []
            for hash_id in row.hash_ids:
                prompt += random.Random(f"{seed} block {hash_id}").choices(pieces, k=self.block_len)
            length = self.input_len(row)
            prompt += random.Random(f"{seed} row {index}").choices(pieces, k=max(0, length - len(prompt)))
            yield prompt[:length]

    def summary(self) -> dict[str, Any]:
        return {
            "num_prompts": len(self.rows),
            "time_scale": self.time_scale,
            "length_scale": self.length_scale,
            "arrival_seconds": round(self.rows[-1].seconds * self.time_scale, 6),
            "prompt_tokens": sum(map(self.input_len, self.rows)),
            "output_tokens": sum(map(self.output_len, self.rows)),
            "repeated_share": round(self._repeated_share(), 4),
        }

    def misfit_note(self, context: int) -> str:
        """Empty if every request fits a context of this many tokens."""
        misfits = [row for row in self.rows if self._length(row) > context]
        if not misfits:
            return ""
        longest = max(row.input_len + row.output_len for row in self.rows)
        # A whole number of tokens for each hash id, so that rounding adds nothing.
        scale = max(1, (context - 2) * HASH_TOKENS // longest) / HASH_TOKENS
        return (
            f"The model's context of {context:,} tokens is too short for {count_of(len(misfits), 'request')}, "
            f"first on {misfits[0].place}. Expect those to fail or be cut short, "
            f"or use --length-scale {math.floor(scale * 10_000) / 10_000:g} or less."
        )

    def _length(self, row: TraceRow) -> int:
        return self.input_len(row) + self.output_len(row)

    def _repeated_share(self) -> float:
        """Of the prompts' tokens, those in a prefix that an earlier prompt had: the most that a cache could hit."""
        blocks: dict[tuple[int, int], int] = {}  # numbered, by the number of the block before and their own id
        lengths: dict[int, int] = {}
        repeated = 0
        for row in self.rows:
            block, left = -1, self.input_len(row)
            for hash_id in row.hash_ids:
                block, length = blocks.setdefault((block, hash_id), len(blocks)), min(left, self.block_len)
                repeated += min(length, lengths.get(block, 0))
                lengths[block] = max(length, lengths.get(block, 0))
                left -= length
        return repeated / sum(map(self.input_len, self.rows))
