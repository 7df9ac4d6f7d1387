"""The model's own log probabilities: before the temperature, and before any logits processor."""

from collections.abc import Callable

from torch import Tensor

from tokenwire_backend.engine.request import Logprobs
from tokenwire_backend.runtime.device import Device
from tokenwire_kernels.ops import Kernels

FLOOR = -9999.0  # JSON has no infinity


class RowLogprobs:
    """Keeps the logprobs of some rows, so that the logits can be edited before the tokens are chosen."""

    def __init__(self, kernels: Kernels, logits: Tensor, top: int | Tensor, vocab_size: int) -> None:
        """`top` is how many of the likeliest tokens to report, or the ids of the tokens to report."""
        self._logprobs = kernels.log_softmax(logits).clamp_(min=FLOOR)  # [rows, padded vocabulary]
        if isinstance(top, int):
            self._top_logprobs, self._top_ids = self._logprobs[:, :vocab_size].topk(min(top, vocab_size))
        else:
            self._top_logprobs, self._top_ids = self._logprobs.index_select(1, top), top.repeat(len(logits), 1)

    def download(self, tokens: Tensor, device: Device) -> Callable[[], list[Logprobs]]:
        """Starts to copy the logprobs of `tokens`, one for each row. Returns a function that waits for them."""
        chosen = self._logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
        download = device.download(chosen, self._top_ids, self._top_logprobs)
        return lambda: [Logprobs(*entry) for entry in zip(*(array.tolist() for array in download()), strict=True)]
