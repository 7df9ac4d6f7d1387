"""Samples a step's tokens on the device, without making the host wait.

A token depends on its row's logits, its request, its history and its position, and on nothing else
in the batch. A row that goes wrong yields -1, which fails that request alone.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from tokenwire_backend.engine.request import Logprobs
from tokenwire_backend.engine.scheduler import ScheduledChunk
from tokenwire_backend.engine.sequence import live_drafts
from tokenwire_backend.runtime.device import Device, Download
from tokenwire_backend.sampling.logprobs import RowLogprobs
from tokenwire_backend.sampling.processors import LogitAdjustment, LogitCall, LogitEdits, NeedsDevice
from tokenwire_backend.sampling.tensors import SamplingTensorBuilder
from tokenwire_kernels.ops import Kernels

_NO_TOKEN = (
    "no token can be chosen: the logits hold NaN or infinity, or the grammar, bad_words, min_tokens, "
    "allowed_token_ids and logits processors together ban every token"
)


@dataclass
class SampledTokens:
    """A step's tokens, one for each row of logits, on their way to the host."""

    tokens: Tensor  # [rows] int32, on the device
    _download: Download
    _logprob_downloads: list[tuple[list[int], Callable[[], list[Logprobs]]]]
    _failures: dict[int, str]
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by row, after `wait`

    def wait(self) -> list[int]:
        tokens: list[int] = self._download()[0].tolist()
        for rows, entries in self._logprob_downloads:
            self.logprobs.update(zip(rows, entries(), strict=True))
        for row in self._failures:
            tokens[row] = -1
        for row, entry in self.logprobs.items():
            if entry.logprob != entry.logprob:  # NaN in logits that a mask then hid
                tokens[row] = -1
        return tokens

    def failure(self, row: int) -> str:
        return self._failures.get(row, _NO_TOKEN)


class Sampler:
    def __init__(self, kernels: Kernels, device: Device, vocab_size: int) -> None:
        """Ids from `vocab_size` up are padding in the embedding. They have no text, and are never chosen."""
        self._kernels = kernels
        self._device = device
        self._vocab_size = vocab_size
        self._tensors = SamplingTensorBuilder(device)

    def sample(self, logits: Tensor, chunks: list[ScheduledChunk]) -> SampledTokens:
        """`logits` has a row for each chunk and for each of its drafts. They are edited in place.

        Drafts that were made ahead, and that a processor cannot take, are made void here.
        """
        if not chunks:
            none = torch.empty(0, dtype=torch.int32, device=logits.device)
            return SampledTokens(none, self._device.download(none), [], {})
        edits = LogitEdits()
        # Rows are grouped by the ids that they ask for, or else by their top-k, which decides how ties fall.
        logprob_rows: defaultdict[int | tuple[int, ...], list[int]] = defaultdict(list)
        row = 0
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.params.logprobs is not None:
                wanted = sequence.params.logprob_token_ids or sequence.params.logprobs
                logprob_rows[wanted] += range(row, row + 1 + len(chunk.drafts))
            if sequence.processors and not sequence.ended:
                _gather_edits(edits, chunk, row)
            row += 1 + len(chunk.drafts)

        logprobs = []
        for wanted, rows in logprob_rows.items():
            top = wanted if isinstance(wanted, int) else self._device.upload(np.array(wanted, dtype=np.int32))
            index = self._device.upload(np.array(rows, dtype=np.int32))
            logprobs.append(
                (rows, index, RowLogprobs(self._kernels, logits.index_select(0, index), top, self._vocab_size))
            )
        if logits.shape[1] > self._vocab_size:
            logits = logits[:, : self._vocab_size]
        self._apply(edits, logits)
        tokens = self._kernels.sample(logits, self._tensors.build(chunks, len(logits)))
        downloads = [
            (rows, each.download(tokens.index_select(0, index), self._device)) for rows, index, each in logprobs
        ]
        return SampledTokens(tokens, self._device.download(tokens), downloads, edits.failures)

    def _apply(self, edits: LogitEdits, logits: Tensor) -> None:
        upload = self._device.upload
        self._adjust(logits, edits.biases)
        uploaded: dict[int, Tensor] = {}  # a request's choices share one array
        for row, offsets in edits.dense_biases:
            if id(offsets) not in uploaded:
                uploaded[id(offsets)] = upload(offsets)
            logits[row, : len(offsets)] += uploaded[id(offsets)]
        self._adjust(logits, edits.penalties)
        if edits.calls:
            self._call_users(edits, logits)
        # An id may be banned twice in one row. Both writes give -inf, so their order does not matter.
        bans = [LogitAdjustment(row, ids, 1.0, np.full(len(ids), -np.inf, dtype=np.float32)) for row, ids in edits.bans]
        self._adjust(logits, bans)
        if edits.masks:
            masks = _one_mask_per_row(edits.masks)
            rows = np.array(list(masks), dtype=np.int32)
            words = np.frombuffer(bytearray().join(masks.values()), dtype=np.int32)
            self._kernels.mask(logits, upload(rows), upload(words.reshape(len(rows), -1)))

    def _call_users(self, edits: LogitEdits, logits: Tensor) -> None:
        """Runs each row's first call, then each row's second, and so on.

        A failed assert on a GPU spoils the CUDA context for every request. So a call gets a copy of its row on the
        host, where it raises an ordinary exception, unless it asks for the device.
        """
        by_row: defaultdict[int, list[LogitCall]] = defaultdict(list)
        for call in edits.calls:
            by_row[call.row].append(call)

        def run(call: LogitCall, row: Tensor, is_copy: bool = False) -> None:
            if call.row not in edits.failures and (failure := call.function(row, is_copy)):
                edits.failures[call.row] = failure

        for calls in zip_longest(*by_row.values()):
            on_device = [call for call in calls if call and (call.on_device or not self._device.asynchronous)]
            if on_host := [call for call in calls if call and not call.on_device and self._device.asynchronous]:
                rows = self._device.upload(np.array([call.row for call in on_host], dtype=np.int64))
                [copies] = self._device.download(logits.index_select(0, rows))()
                for call, copy in zip(on_host, copies, strict=True):
                    try:
                        run(call, torch.from_numpy(copy), is_copy=True)
                    except NeedsDevice:
                        on_device.append(call)
                logits.index_copy_(0, rows, self._device.upload(copies))
            for call in on_device:
                run(call, logits[call.row])

    def _adjust(self, logits: Tensor, adjustments: list[LogitAdjustment]) -> None:
        sizes = [len(each.ids) for each in adjustments]
        if not any(sizes):
            return
        rows, ids, penalties, offsets = zip(*adjustments, strict=True)
        columns = (
            np.array(rows, dtype=np.int32).repeat(sizes),
            np.concatenate(ids),
            np.array(penalties, dtype=np.float32).repeat(sizes),
            np.concatenate(offsets),
        )
        self._kernels.adjust(logits, *map(self._device.upload, columns))


def _one_mask_per_row(masks: list[tuple[int, bytes]]) -> dict[int, bytes]:
    """A row with both a grammar and allowed_token_ids keeps the ids that both allow."""
    merged: dict[int, bytes] = {}
    for row, mask in masks:
        if row in merged:
            mask = (np.frombuffer(mask, dtype=np.uint8) & np.frombuffer(merged[row], dtype=np.uint8)).tobytes()
        merged[row] = mask
    return merged


def _gather_edits(edits: LogitEdits, chunk: ScheduledChunk, first_row: int) -> None:
    processors = chunk.sequence.processors
    for processor in processors:
        processor.emit(edits, first_row)
    if not chunk.drafts:
        return
    drafts = list(live_drafts(chunk.drafts))
    if chunk.assumed:
        for processor in processors:
            drafts = processor.trim(drafts)
        chunk.void_drafts(keep=len(drafts))
    for processor in processors if drafts else ():
        for row, draft in enumerate(drafts, first_row + 1):
            processor.advance(draft)
            processor.emit(edits, row)
        processor.rewind(len(drafts))
