"""Dummy steps for start-up: to profile memory, to compile kernels, and to check graphs.

Every rank makes these calls, in the same order. They write only to a cache that holds nothing yet.
"""

from itertools import accumulate

import torch

from tokenwire_backend.engine.request import EngineRequest, SamplingParams
from tokenwire_backend.engine.scheduler import ScheduledChunk
from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.engine.step import StepInput
from tokenwire_backend.runtime.runner import ModelRunner
from tokenwire_backend.sampling.processors import HistoryProcessor, LogitEdits, Penalties
from tokenwire_backend.sampling.sampler import Sampler
from tokenwire_backend.sampling.tensors import pack_sampling

_CHECKED_PROMPT = 67  # tokens: enough for attention's large tiles, and no bucket's size
_EVERY_FEATURE = SamplingParams(max_tokens=1, top_k=2, top_p=0.9, min_p=0.1, repetition_penalty=2, logprobs=5)


def largest_step(runner: ModelRunner, sampler: Sampler) -> None:
    """The step that needs the most memory. A cache of one block is enough for it."""
    _step(runner, sampler, runner.limits.max_tokens, runner.limits.max_samples, num_blocks=1)


def warm_up(runner: ModelRunner, sampler: Sampler, num_blocks: int) -> None:
    """Runs steps of many sizes, since a kernel is compiled, and a cuBLAS algorithm chosen, on first use."""
    most = runner.limits.max_tokens
    for tokens in sorted({most, *(1 << power for power in range(most.bit_length()))}):
        for rows in sorted({1, min(tokens, runner.limits.max_samples)}):
            _step(runner, sampler, tokens, rows, num_blocks)


def check_graphs(runner: ModelRunner, num_blocks: int) -> str | None:
    """Replays each kind of graph on input that it was not captured with. Returns a problem, or None."""
    limits, problem = runner.limits, None
    for query_len in sorted({1, 1 + limits.max_drafts, _CHECKED_PROMPT + limits.max_drafts}):
        length = min(query_len, limits.max_len, limits.max_tokens, num_blocks * limits.block_size)
        spare_blocks = num_blocks - -(-length // limits.block_size)
        lens = [length, *[1] * min(2, limits.max_seqs - 1, limits.max_tokens - length, spare_blocks)]
        results = []
        for first_token, eager in ((1, True), (2, True), (1, False)):  # the second overwrites the first's result
            step = _dummy_step(runner, lens, num_blocks, first_token)
            runner.forward_locally(step, eager=eager)
            states = runner.hidden[: len(lens)] if runner.is_last_stage else runner.model.outbox[: sum(lens)]
            results.append(states.to(torch.float32, copy=True))
        expected, _, replayed = results
        error = float((replayed - expected).norm() / expected.norm())
        if not error <= 1e-2:  # it goes on, since the other stages do
            problem = problem or f"a replay differs from the same step run eagerly by {error:.2g} of its size"
    return problem


def _step(runner: ModelRunner, sampler: Sampler, tokens: int, rows: int, num_blocks: int) -> None:
    limits = runner.limits
    count = min(max(rows, -(-tokens // limits.max_len)), limits.max_seqs)
    lens = [min(tokens // count + (index < tokens % count), limits.max_len) for index in range(count)]
    step = _dummy_step(runner, lens, num_blocks)
    step.output_rows = list(range(min(rows, len(step.token_ids))))
    runner.forward_locally(step, eager=True)
    if not runner.is_last_stage:
        return
    logits = runner.logits_locally(0, len(step.output_rows))
    sequence = Sequence(EngineRequest(0, [0], _EVERY_FEATURE), max_len=2, stop_ids=frozenset())
    sequence.packed_sampling = pack_sampling(_EVERY_FEATURE)
    sequence.processors = [Penalties(_EVERY_FEATURE, [0]), _AllowAll(logits.shape[1])]
    sampler.sample(logits, [ScheduledChunk(sequence, 0, 1, samples=True)] * len(logits)).wait()


def _dummy_step(runner: ModelRunner, lens: list[int], num_blocks: int, first_token: int = 1) -> StepInput:
    """Fresh sequences of these lengths. Each has blocks of its own, as long as there are enough."""
    size, vocab_size, groups = runner.limits.block_size, runner.model.vocab_size, len(runner.windows)
    cells = [(row, column) for row, length in enumerate(lens) for column in range(-(-length // size) * groups)]
    return StepInput(
        token_ids=[(first_token + 7 * index) % vocab_size for index in range(sum(lens))],
        query_lens=lens,
        context_lens=lens,
        table_rows=list(range(len(lens))),
        adapters=[-1] * len(lens),
        output_rows=[end - 1 for end in accumulate(lens)],
        num_samples=len(lens),
        table_updates=[(row, column, index % (num_blocks * groups)) for index, (row, column) in enumerate(cells)],
    )


class _AllowAll(HistoryProcessor):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self._mask = b"\xff" * 4 * -(-vocab_size // 32)

    def emit(self, edits: LogitEdits, row: int) -> None:
        edits.masks.append((row, self._mask))
