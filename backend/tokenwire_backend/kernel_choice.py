"""Chooses the kernel set, once, and checks it. Only `--kernels auto` may fall back, and never silently."""

import logging
import os

import torch

from tokenwire.errors import SetupError
from tokenwire_backend.device import Device
from tokenwire_backend.models import Decoder, ModelSpec
from tokenwire_backend.options import EngineOptions
from tokenwire_kernels.ops import Kernels
from tokenwire_kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


class KernelChoice:
    def __init__(self, options: EngineOptions, device: Device, spec: ModelSpec, threads: int) -> None:
        self._options = options
        self._device = device
        self.fallbacks: list[str] = []  # the parts that run a slower way than they should
        self.capturable = False  # whether every op can be captured in a CUDA graph
        self.description = "the slow reference kernels"
        self.kernels = self._choose(spec, threads)
        if options.deterministic and not self.kernels.batch_invariant:
            raise SetupError("--deterministic needs the cpu or triton kernels: the reference depends on the batch")

    def check_ops(self, decoder: Decoder, dtype: torch.dtype, lora_rank: int) -> None:
        """Compares each Triton op with the reference on this very device, at the model's shapes."""
        if self.kernels.name != "triton" or not self._device.asynchronous:
            return  # the interpreter is no device, and would take minutes
        from tokenwire_kernels.selfcheck import check_ops
        from tokenwire_kernels.triton import TritonKernels

        assert isinstance(self.kernels, TritonKernels)
        spec = decoder.spec
        failures = check_ops(
            self.kernels,
            dtype=dtype,
            heads=decoder.heads,
            hidden_size=spec.hidden_size,
            intermediate_size=spec.intermediate_size,
            vocab_size=spec.vocab_size,
            block_size=self._options.block_size,
            experts=spec.experts,
            experts_per_token=spec.experts_per_token,
            int8=self._options.quantization == "int8",
            lora_rank=lora_rank,
        )
        for op, reason in failures.items():
            problem = f"the Triton op {op} failed its self-check on {self._device.name}: {reason}"
            if self._options.deterministic:
                raise SetupError(f"{problem}. Without --deterministic, --kernels auto would use the reference")
            self.fall_back(op, problem, "it runs on the slow reference")
            self.kernels.fall_back(op)
        self.capturable = self.kernels.capturable

    def fall_back(self, part: str, problem: str, instead: str) -> None:
        if self._options.kernels != "auto":
            raise SetupError(f"--kernels {self._options.kernels}: {problem}. With --kernels auto {instead}")
        log.warning("FALLING BACK: %s, so %s", problem, instead)
        self.fallbacks.append(part)

    def _choose(self, spec: ModelSpec, threads: int) -> Kernels:
        name, device = self._options.kernels, self._device
        if name == "auto":
            name = "cpu" if device.kind == "cpu" else "triton"
        if name == "cpu" and device.kind != "cpu":
            raise SetupError("--kernels cpu needs --device cpu")
        if name == "triton" and device.kind == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            raise SetupError("--kernels triton needs a GPU or, to try them slowly on a CPU, TRITON_INTERPRET=1")
        try:
            if name != "reference" and spec.head_dim % 16:
                raise _Unusable(f"the {name} kernels need a head size that is a multiple of 16, not {spec.head_dim}")
            if name == "cpu":
                return self._cpu(threads)
            if name == "triton":
                return self._triton()
        except _Unusable as problem:
            self.fall_back("all", str(problem), "the model runs on the slow reference kernels")
        return ReferenceKernels(device.torch)

    def _cpu(self, threads: int) -> Kernels:
        try:
            from tokenwire_kernels.cpu import CpuKernels
        except ImportError:
            raise _Unusable("the C kernels were not built (install a C compiler, then reinstall tokenwire)") from None
        kernels = CpuKernels(threads)
        self.description = f"the cpu kernels ({kernels.isa}, {threads} thread{'s' * (threads > 1)})"
        return kernels

    def _triton(self) -> Kernels:
        try:
            from tokenwire_kernels.triton import TritonKernels

            kernels = TritonKernels(self._device.torch, self._options.deterministic)
        except Exception as error:  # its driver compiles a C file on first use, which fails in many ways
            raise _Unusable(
                f"Triton cannot start ({type(error).__name__}: {error}); it needs a C compiler, Python's headers "
                "and a writable TRITON_CACHE_DIR"
            ) from None
        self.description = "the triton kernels" + " (deterministic)" * self._options.deterministic
        return kernels


class _Unusable(Exception):
    """A kernel set cannot run here."""
