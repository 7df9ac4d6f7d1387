"""Flattens the scheduler's plan into plain lists, which each rank's runner turns into tensors."""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate

from tokenwire_backend.engine.prompt_images import ImageChunk
from tokenwire_backend.engine.scheduler import ScheduledChunk
from tokenwire_backend.engine.sequence import NO_ADAPTER


@dataclass(slots=True)
class StepInput:
    token_ids: list[int]
    # One entry for each sequence.
    query_lens: list[int]
    context_lens: list[int]
    table_rows: list[int]
    adapters: list[int]
    # Indices into `token_ids` whose hidden states are needed. Tokens are sampled from the first `num_samples`.
    output_rows: list[int]
    num_samples: int
    # New entries of the block table: (row, index in the sequence's blocks, block).
    table_updates: list[tuple[int, int, int]] = field(default_factory=list)
    # Tokens that the device is still sampling: their indices in `token_ids`, and their rows in the last step's samples.
    in_flight_at: list[int] = field(default_factory=list)
    in_flight_from: list[int] = field(default_factory=list)
    # The last step's drafts, by index into those two lists. Positions here take them all to be right.
    in_flight_drafts: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # Slots of recurrent state: the one that each sequence starts from, and (index into `token_ids`, slot to write).
    state_sources: list[int] = field(default_factory=list)
    state_targets: list[tuple[int, int]] = field(default_factory=list)
    # Spans of `token_ids`: those of token type 1, and those whose positions are shifted by images before them.
    second_segments: list[slice] = field(default_factory=list)
    position_shifts: list[tuple[slice, int]] = field(default_factory=list)
    images: list[ImageChunk] = field(default_factory=list)

    def output_adapters(self) -> list[int]:
        """The adapter slot of each output row, or nothing if the step uses no adapter."""
        if max(self.adapters) == NO_ADAPTER:
            return []
        ends = list(accumulate(self.query_lens))
        return [self.adapters[bisect_right(ends, row)] for row in self.output_rows]


def build_step(plan: list[ScheduledChunk]) -> StepInput:
    step = StepInput(
        token_ids=[],
        query_lens=[chunk.stop - chunk.start for chunk in plan],
        context_lens=[chunk.stop for chunk in plan],
        table_rows=[chunk.sequence.table_row for chunk in plan],
        adapters=[chunk.sequence.adapter_slot for chunk in plan],
        output_rows=[],
        num_samples=0,
    )
    token_ids, rows = step.token_ids, step.output_rows
    prompt_rows: list[int] = []
    for chunk in plan:
        sequence = chunk.sequence
        if positions := chunk.hidden_positions:
            shift = len(token_ids) - chunk.start
            prompt_rows += range(positions.start + shift, positions.stop + shift)
        if sequence.images or sequence.second_segment:
            _add_prompt_parts(step, chunk)
        if chunk.states:
            step.state_sources.append(chunk.states.source)
            shift = len(token_ids) - chunk.start - 1
            step.state_targets += [(length + shift, slot) for length, slot in chunk.states.targets.items()]
        if sequence.in_flight_row is None:
            token_ids += sequence.tokens[chunk.start : chunk.stop]
        else:
            if sequence.in_flight_drafts:
                step.in_flight_drafts[len(step.in_flight_at)] = sequence.in_flight_drafts
            step.in_flight_at.append(len(token_ids))
            step.in_flight_from.append(sequence.in_flight_row)
            token_ids.append(0)
        if chunk.samples:
            rows.append(len(token_ids) - 1)
            for draft in chunk.drafts:
                rows.append(len(token_ids))
                token_ids.append(draft)
        while sequence.table_len < len(sequence.blocks):
            step.table_updates.append((sequence.table_row, sequence.table_len, sequence.blocks[sequence.table_len]))
            sequence.table_len += 1
    step.num_samples = len(rows)
    rows += prompt_rows
    return step


def _add_prompt_parts(step: StepInput, chunk: ScheduledChunk) -> None:
    """For the chunk whose tokens come next in the step."""
    sequence, first = chunk.sequence, len(step.token_ids)
    end = first + chunk.stop - chunk.start
    if sequence.second_segment:
        step.second_segments.append(slice(first + sequence.second_segment, end))
    if images := sequence.images:
        step.position_shifts.append((slice(first, end), images.position_shift))
        if part := images.chunk(first, chunk.start, chunk.stop):
            step.images.append(part)
