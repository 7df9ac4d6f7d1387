"""A plan as the plain data that the runner, on every rank, turns into tensors."""

from dataclasses import dataclass, field

from tokenwire_backend.scheduler import Chunk


@dataclass(slots=True)
class Step:
    token_ids: list[int]
    # One entry for each sequence.
    query_lens: list[int]
    context_lens: list[int]
    table_rows: list[int]
    adapters: list[int]
    # Tokens whose hidden states are wanted: the first `num_samples` to sample from, then those to read.
    output_rows: list[int]
    num_samples: int
    # New entries of the block table: (row, column, block).
    table_updates: list[tuple[int, int, int]] = field(default_factory=list)
    # Places in `token_ids` that the host doesn't know yet, and their rows in the last step's samples.
    unknown_at: list[int] = field(default_factory=list)
    unknown_from: list[int] = field(default_factory=list)


def build_step(plan: list[Chunk]) -> Step:
    step = Step(
        token_ids=[],
        query_lens=[chunk.stop - chunk.start for chunk in plan],
        context_lens=[chunk.stop for chunk in plan],
        table_rows=[chunk.sequence.table_row for chunk in plan],
        adapters=[chunk.sequence.adapter for chunk in plan],
        output_rows=[],
        num_samples=0,
    )
    token_ids, rows = step.token_ids, step.output_rows
    read_rows: list[int] = []
    for chunk in plan:
        sequence = chunk.sequence
        if chunk.reads:
            shift = len(token_ids) - chunk.start
            read_rows += range(chunk.reads.start + shift, chunk.reads.stop + shift)
        if sequence.unknown_row is None:
            token_ids += sequence.tokens[chunk.start : chunk.stop]
        else:
            step.unknown_at.append(len(token_ids))
            step.unknown_from.append(sequence.unknown_row)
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
    rows += read_rows
    return step
