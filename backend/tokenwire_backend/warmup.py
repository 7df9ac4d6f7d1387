"""Steps on made-up input, for start-up: to profile memory, to compile kernels, and to check graphs.

Every rank makes these calls, in the same order. They write only to a cache that holds nothing yet.
"""

from itertools import accumulate

import torch

from tokenwire_backend.request import Request, SamplingParams
from tokenwire_backend.runner import Runner
from tokenwire_backend.sampling.draws import pack_draw
from tokenwire_backend.sampling.processors import Edits, OutputProcessor, Penalties
from tokenwire_backend.sampling.sampler import Sampler
from tokenwire_backend.scheduler import Chunk
from tokenwire_backend.sequence import Sequence
from tokenwire_backend.step import Step

_EVERY_FEATURE = SamplingParams(max_tokens=1, top_k=2, top_p=0.9, min_p=0.1, repetition_penalty=2, logprobs=5)


def largest_step(runner: Runner, sampler: Sampler) -> None:
    """The step that needs the most memory. A cache of one block is enough for it."""
    _step(runner, sampler, runner.capacity.max_tokens, runner.capacity.max_samples, num_blocks=1)


def warm_up(runner: Runner, sampler: Sampler, num_blocks: int) -> None:
    """Runs steps of many sizes, since a kernel is compiled, and a cuBLAS algorithm chosen, on first use."""
    most = runner.capacity.max_tokens
    for tokens in sorted({most, *(1 << power for power in range(most.bit_length()))}):
        for rows in sorted({1, min(tokens, runner.capacity.max_samples)}):
            _step(runner, sampler, tokens, rows, num_blocks)


def check_graphs(runner: Runner, num_blocks: int) -> str | None:
    """Replays each kind of graph on input that it was not captured with. Says how that differs from eager, if so."""
    capacity = runner.capacity
    for query_len in sorted({1, 1 + capacity.max_drafts}):
        length = min(query_len, capacity.max_len, capacity.max_tokens, num_blocks * capacity.block_size)
        fitting = num_blocks // -(-length // capacity.block_size)
        lens = [length] * min(3, capacity.max_seqs, capacity.max_tokens // length, fitting)
        results = []
        for first_token, eager in ((1, True), (2, True), (1, False)):  # the second leaves other values everywhere
            step = _made_up(runner, lens, num_blocks, first_token)
            runner.run(step, eager=eager)
            results.append(runner.hidden[: len(lens)].to(torch.float32, copy=True))
        expected, _, replayed = results
        error = float((replayed - expected).norm() / expected.norm())
        if not error <= 1e-2:
            return f"a replay differs from the same step run eagerly by {error:.2g} of its size"
    return None


def _step(runner: Runner, sampler: Sampler, tokens: int, rows: int, num_blocks: int) -> None:
    capacity = runner.capacity
    count = min(max(rows, -(-tokens // capacity.max_len)), capacity.max_seqs)
    lens = [min(tokens // count + (index < tokens % count), capacity.max_len) for index in range(count)]
    step = _made_up(runner, lens, num_blocks)
    step.output_rows = list(range(min(rows, len(step.token_ids))))
    runner.run(step, eager=True)
    logits = runner.project(0, len(step.output_rows))
    sequence = Sequence(Request(0, [0], _EVERY_FEATURE), max_len=2, stop_ids=frozenset())
    sequence.draw = pack_draw(_EVERY_FEATURE)
    sequence.processors = [Penalties(_EVERY_FEATURE, [0]), _AllowAll(logits.shape[1])]
    sampler.sample(logits, [Chunk(sequence, 0, 1, samples=True)] * len(logits)).wait()


def _made_up(runner: Runner, lens: list[int], num_blocks: int, first_token: int = 1) -> Step:
    """Fresh sequences of these lengths. Each has blocks of its own, as long as there are enough."""
    size, vocab_size = runner.capacity.block_size, runner.decoder.spec.vocab_size
    cells = [(row, column) for row, length in enumerate(lens) for column in range(-(-length // size))]
    return Step(
        token_ids=[(first_token + 7 * index) % vocab_size for index in range(sum(lens))],
        query_lens=lens,
        context_lens=lens,
        table_rows=list(range(len(lens))),
        adapters=[-1] * len(lens),
        output_rows=[end - 1 for end in accumulate(lens)],
        num_samples=len(lens),
        table_updates=[(row, column, index % num_blocks) for index, (row, column) in enumerate(cells)],
    )


class _AllowAll(OutputProcessor):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self._mask = b"\xff" * 4 * -(-vocab_size // 32)

    def emit(self, edits: Edits, row: int) -> None:
        edits.masks.append((row, self._mask))
