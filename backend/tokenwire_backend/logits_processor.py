"""The base class of your own logits processors. This is the backend's only public module."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor


class LogitsProcessor(ABC):
    """Changes the logits before each token is sampled.

    The server loads a subclass with `--logits-processors MODULE:CLASS`. For each choice of a request
    that names the class, it makes an instance, with the request's arguments as keywords. An exception
    from the constructor refuses the request, and one from a call fails it. No other request is harmed.
    """

    on_device: ClassVar[bool] = False
    """Set it to get the logits on the model's GPU, which spares each step a wait and two copies.

    The server sets it for a class that turns out to have tensors of its own on the GPU.
    A fault there, such as an index out of range, cannot be caught: it ends the backend and all its requests.
    """

    @abstractmethod
    def __call__(self, prompt_token_ids: Sequence[int], output_token_ids: Sequence[int], logits: Tensor) -> Tensor:
        """Returns the new logits: `logits` changed in place, or another tensor of its shape.

        `logits` is fp32, with one entry for each token id, and on the CPU unless `on_device` is set. The
        result must depend on these arguments and the constructor's alone. Speculation asks about outputs
        that are then thrown away, and a resumed stream starts part-way, so do not count calls.
        """
