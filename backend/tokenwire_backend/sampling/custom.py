"""Loads and runs users' own logits processors. An exception in one fails only its own request."""

import functools
import importlib
import inspect
import json
import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from torch import Tensor

from tokenwire.errors import RequestError, SetupError
from tokenwire_backend.logits_processor import LogitsProcessor
from tokenwire_backend.sampling.processors import HistoryProcessor, LogitCall, LogitEdits, NeedsDevice

log = logging.getLogger(__name__)


def load_processors(names: Iterable[str]) -> dict[str, type[LogitsProcessor]]:
    """Resolves --logits-processors to classes by name. The working directory is searched last."""
    classes: dict[str, type[LogitsProcessor]] = {}
    for name in names:
        module, _, attribute = name.partition(":")
        if not module or not attribute:
            raise SetupError(f"--logits-processors takes MODULE:CLASS, not {name!r}")
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            kind = getattr(importlib.import_module(module), attribute)
        except Exception as error:
            raise SetupError(f"--logits-processors cannot load {name}: {_describe(error)}") from None
        if not (isinstance(kind, type) and issubclass(kind, LogitsProcessor)) or inspect.isabstract(kind):
            raise SetupError(
                f"--logits-processors: {name} must be a subclass of "
                "tokenwire_backend.logits_processor.LogitsProcessor that defines __call__"
            )
        if classes.setdefault(attribute, kind) is not kind:
            raise SetupError(f"--logits-processors has two classes named {attribute}, and requests name only the class")
    return classes


class CustomProcessor(HistoryProcessor):
    def __init__(self, kind: type[LogitsProcessor], arguments: str, prompt: list[int]) -> None:
        super().__init__()
        self._name = kind.__name__
        self._prompt = tuple(prompt)
        self._kind, self._arguments = kind, arguments
        self._processor = self._construct()

    def fork(self) -> Self:
        other = super().fork()
        other._processor = self._construct()
        return other

    def _construct(self) -> LogitsProcessor:
        try:
            return self._kind(**json.loads(self._arguments or "{}"))
        except (Exception, SystemExit) as error:
            message = f"the logits processor {self._name} refused its arguments: {_describe(error)}"
            raise RequestError(message, field="logits_processors") from None

    def emit(self, edits: LogitEdits, row: int) -> None:
        edits.calls.append(LogitCall(row, functools.partial(self._call, tuple(self.output)), self._kind.on_device))

    def _call(self, output: tuple[int, ...], logits: Tensor, is_copy: bool) -> str | None:
        try:
            # A copy, so that the processor can neither reach other rows nor keep a view of the shared buffer.
            result = self._processor(self._prompt, output, logits.clone())
            if not isinstance(result, Tensor) or result.shape != logits.shape:
                raise TypeError(f"it must return a tensor of shape {list(logits.shape)}")
            logits.copy_(result.detach())
        except (Exception, SystemExit) as error:
            # A class that keeps tensors on the GPU works without setting `on_device`, as it did in release 1.
            if is_copy and isinstance(error, RuntimeError) and "same device" in str(error):
                log.info("The logits processor %s has tensors on the GPU, so it runs there", self._name)
                self._kind.on_device = True
                raise NeedsDevice from None
            log.warning("The logits processor %s raised", self._name, exc_info=True)
            return f"the logits processor {self._name} failed: {_describe(error)}"
        return None


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".encode(errors="replace").decode()[:1000]
