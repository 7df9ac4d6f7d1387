"""The model's input tensors. They never move, so recorded steps can be replayed on new contents."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_backend.engine.sequence import VOID_DRAFT
from tokenwire_backend.engine.step import StepInput
from tokenwire_backend.runtime.device import Device
from tokenwire_kernels.ops import PADDING, TokenBatch

_TOKEN_FIELDS = ("token_ids", "positions", "slots", "adapters", "state_targets")
_ENCODER_FIELDS = ("visible_ends", "token_types")
_SEQUENCE_FIELDS = ("query_starts", "context_lens", "table_rows", "state_sources")

_Ints = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class StepLimits:
    """The most that a step may hold."""

    max_tokens: int
    max_seqs: int
    max_len: int
    block_size: int
    max_drafts: int = 0
    spare_tokens: int = 0  # those of `max_tokens` that are kept for finishing an image

    @property
    def max_samples(self) -> int:
        return min(self.max_tokens, self.max_seqs * (1 + self.max_drafts))


class StepShape(NamedTuple):
    """The sizes that are fixed in a recorded step. A step may be padded up to a larger shape."""

    tokens: int
    sequences: int
    output_rows: int
    max_query_len: int


class InputBuffers:
    def __init__(
        self,
        device: Device,
        limits: StepLimits,
        scales: Sequence[int] = (1,),
        *,
        recurrent: bool = False,
        encoder: bool = False,
    ) -> None:
        """Each group of layers has its own rows of the block table, and so its own slots.

        `scales` has an entry for each group, as in cache/groups.py.
        """
        self._num_groups = num_groups = len(scales)
        self._scales = np.array(scales, dtype=np.int32)
        self._max_seqs = limits.max_seqs
        self._device = device
        self._recurrent = recurrent
        self._encoder = encoder
        self._token_fields = _TOKEN_FIELDS + _ENCODER_FIELDS * encoder
        self._block_size = limits.block_size
        sizes = dict.fromkeys((*self._token_fields, "output_rows"), limits.max_tokens)
        sizes |= dict.fromkeys(_SEQUENCE_FIELDS, limits.max_seqs + 1)
        for group in range(1, num_groups):
            sizes |= {f"slots {group}": limits.max_tokens, f"table_rows {group}": limits.max_seqs}
        # All fields share one buffer, so a step takes one copy. Each is aligned to 64 bytes for Triton's vector loads.
        starts = np.cumsum([0, *(-(-size // 16) * 16 for size in sizes.values())]).tolist()
        spans = {name: slice(starts[index], starts[index + 1]) for index, name in enumerate(sizes)}
        self._starts = {name: span.start for name, span in spans.items()}
        self._staging = np.zeros(starts[-1], dtype=np.int32)
        self._buffer = torch.zeros(starts[-1], dtype=torch.int32, device=device.torch)
        self._host = {name: self._staging[span] for name, span in spans.items()}
        self._fields = {name: self._buffer[span] for name, span in spans.items()}
        # The table stays on the device and gets only its new entries, so a step costs the same at any length.
        self._host_table = np.zeros(
            (num_groups * limits.max_seqs, -(-limits.max_len // limits.block_size)), dtype=np.int32
        )
        self._table = torch.zeros(self._host_table.shape, dtype=torch.int32, device=device.torch)

    def filled_on_device(self, step: StepInput) -> Tensor:
        """All that `fill_in_flight` may have changed."""
        return self._buffer if step.in_flight_drafts else self._fields["token_ids"][: len(step.token_ids)]

    def batch(self, shape: StepShape) -> TokenBatch:
        fields = self._fields
        return TokenBatch(
            **{name: fields[name][: shape.tokens] for name in self._token_fields},
            query_starts=fields["query_starts"][: shape.sequences + 1],
            context_lens=fields["context_lens"][: shape.sequences],
            table_rows=fields["table_rows"][: shape.sequences],
            state_sources=fields["state_sources"][: shape.sequences],
            block_table=self._table,
            output_rows=fields["output_rows"][: shape.output_rows],
            max_query_len=shape.max_query_len,
            other_groups=tuple(
                (fields[f"slots {group}"][: shape.tokens], fields[f"table_rows {group}"][: shape.sequences])
                for group in range(1, self._num_groups)
            ),
        )

    def load(self, step: StepInput, shape: StepShape) -> None:
        if step.table_updates:
            updates = np.array(step.table_updates, dtype=np.int32).T.copy()  # [3, entries]
            if self._num_groups > 1:
                updates[1], groups = np.divmod(updates[1], self._num_groups)
                updates[0] += groups * self._max_seqs
                updates[2] *= self._scales[groups]
            self._host_table[updates[0], updates[1]] = updates[2]
            rows, columns, blocks = self._device.upload(updates)
            self._table.index_put_((rows, columns), blocks)

        per_sequence = [step.query_lens, step.context_lens, step.table_rows, step.adapters]
        lens, contexts, table_rows, adapters = np.array(per_sequence, dtype=np.int32)
        ends = lens.cumsum()
        count = len(step.token_ids)
        positions = np.arange(count) + (contexts - ends).repeat(lens)
        by_group = []
        for group in range(self._num_groups):
            own_rows, suffix = table_rows + group * self._max_seqs, _suffix(group)
            by_group += [
                (f"slots{suffix}", self._slots(own_rows.repeat(lens), positions), shape.tokens, -1),
                (f"table_rows{suffix}", own_rows, shape.sequences, 0),
            ]
        for name, values, size, padding in (
            *by_group,
            ("token_ids", step.token_ids, shape.tokens, 0),
            ("positions", positions, shape.tokens, 0),
            ("adapters", adapters.repeat(lens), shape.tokens, PADDING),
            ("query_starts", ends - lens, shape.sequences + 1, count),
            ("context_lens", contexts, shape.sequences, 0),
            ("output_rows", step.output_rows, shape.output_rows, 0),
        ):
            field = self._host[name]
            field[: len(values)] = values
            if len(values) < size:
                field[len(values) : size] = padding
        for span, shift in step.position_shifts:
            self._host["positions"][span] += shift
        if self._encoder:
            self._host["visible_ends"][:count] = contexts.repeat(lens)
            self._host["token_types"][:count] = 0
            for span in step.second_segments:
                self._host["token_types"][span] = 1
        if self._recurrent:
            self._load_state_slots(step, shape)
        self._device.copy_into(self._buffer, self._staging)

    def fill_in_flight(self, step: StepInput, samples: Tensor) -> None:
        """Copies the last step's tokens into this one on the device, so that the host need not wait for them."""
        if step.in_flight_drafts:
            self._fill_after_drafts(step, samples)
            return
        at, source = self._device.upload(np.array([step.in_flight_at, step.in_flight_from], dtype=np.int64))
        # A failed row's token is -1, which must not index the embedding. Its sequence ends at the next commit.
        self._fields["token_ids"].index_copy_(0, at, samples.index_select(0, source).clamp_(min=0))

    def _fill_after_drafts(self, step: StepInput, samples: Tensor) -> None:
        """The host lists what each input would be for each number of accepted drafts, and the device picks."""
        num_in_flight, width = len(step.in_flight_at), 1 + max(map(len, step.in_flight_drafts.values()))
        drafts, counts = np.full((num_in_flight, width), VOID_DRAFT), np.zeros(num_in_flight, dtype=np.int64)
        for index, own in step.in_flight_drafts.items():
            drafts[index, : len(own)], counts[index] = own, len(own)
        accepted = np.minimum(np.arange(width), counts[:, None])
        rows = np.array(step.in_flight_from)[:, None] + accepted
        # The first inputs are the tokens themselves, whose choices only the device has.
        tokens = (self._starts["token_ids"] + np.array(step.in_flight_at), np.arange(num_in_flight), rows)
        inputs = [tokens, *self._inputs_after_drafts(step, counts[:, None] - accepted)]
        arrays = [rows, drafts, *map(np.concatenate, zip(*inputs, strict=True))]

        words = self._device.upload(np.concatenate([array.ravel() for array in arrays]).astype(np.int32))
        sample_rows, expected, places, owners, choices = words.split_with_sizes([array.size for array in arrays])
        drawn = samples.index_select(0, sample_rows)
        first_wrong = (drawn != expected).view(torch.uint8).view(-1, width).argmax(1, keepdim=True)
        torch.clamp(drawn, min=0, out=choices[: len(drawn)])
        picked = choices.view(-1, width).gather(1, first_wrong.index_select(0, owners))
        self._buffer.index_put_((places,), picked.view(-1))

    def _inputs_after_drafts(self, step: StepInput, rejected: _Ints) -> list[tuple[_Ints, _Ints, _Ints]]:
        """For each field that rejected drafts move back: places in the buffer, their rows of `rejected`, and values."""
        owners, lens = np.array(list(step.in_flight_drafts)), np.array(step.query_lens)
        ends = lens.cumsum()
        sequences = ends.searchsorted(np.array(step.in_flight_at)[owners], side="right")
        contexts, sizes = self._host["context_lens"][sequences], lens[sequences]
        from_end = np.arange(sizes.sum()) - sizes.cumsum().repeat(sizes)  # of each token: -1 for a sequence's last
        tokens, token_owners = ends[sequences].repeat(sizes) + from_end, owners.repeat(sizes)
        back = rejected[token_owners]
        inputs = [
            (self._starts["context_lens"] + sequences, owners, contexts[:, None] - rejected[owners]),
            (self._starts["positions"] + tokens, token_owners, self._host["positions"][tokens, None] - back),
        ]
        positions = (contexts.repeat(sizes) + from_end)[:, None] - back
        for suffix in map(_suffix, range(self._num_groups)):
            table_rows = self._host[f"table_rows{suffix}"][sequences].repeat(sizes)[:, None]
            inputs.append((self._starts[f"slots{suffix}"] + tokens, token_owners, self._slots(table_rows, positions)))
        return inputs

    def _slots(self, table_rows: _Ints, positions: _Ints) -> _Ints:
        column, offset = np.divmod(positions, self._block_size)
        slots: _Ints = self._host_table[table_rows, column] * self._block_size + offset
        return slots

    def _load_state_slots(self, step: StepInput, shape: StepShape) -> None:
        sources, targets = self._host["state_sources"], self._host["state_targets"]
        sources[: shape.sequences] = targets[: shape.tokens] = -1
        sources[: len(step.state_sources)] = step.state_sources
        for index, slot in step.state_targets:
            targets[index] = slot


def _suffix(group: int) -> str:
    """Of the names of a group's own fields."""
    return f" {group}" if group else ""
