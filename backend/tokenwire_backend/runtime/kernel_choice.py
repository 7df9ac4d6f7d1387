"""Chooses the kernel set, once, and checks it. Only `--kernels auto` may fall back, and never silently."""

import functools
import logging
import os
from collections.abc import Sequence

import torch

from tokenwire.errors import SetupError
from tokenwire_backend.layers import (
    MLP,
    Experts,
    PagedAttention,
    PagedLatentAttention,
    Recurrence,
    Router,
    SparseIndexer,
)
from tokenwire_backend.layers.compressed_attention import Compressor
from tokenwire_backend.layers.hyper_connection import HyperConnection
from tokenwire_backend.layers.latent_attention import PagedLatents
from tokenwire_backend.models import CausalLM
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.runtime.device import Device
from tokenwire_kernels.ops import Kernels, PackedWeight, RoutingParams
from tokenwire_kernels.quantize import fp8_span
from tokenwire_kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


class KernelChoice:
    def __init__(
        self, options: EngineOptions, device: Device, model: CausalLM, threads: int, placement: Sequence[set[int]] = ()
    ) -> None:
        """`placement` has the processors for each CPU thread, if it matters where they run."""
        self._placement = placement
        self._options = options
        self._device = device
        self.fallbacks: list[str] = []  # the parts that run a slower way than they should
        self.capturable = False  # whether every op can be captured in a CUDA graph
        self.description = "the slow reference kernels"
        self._hardware = device.name  # as far as it changes the arithmetic
        self.kernels = self._choose(_head_sizes(model), threads)
        if options.deterministic and not self.kernels.batch_invariant:
            raise SetupError("--deterministic needs the cpu or triton kernels: the reference depends on the batch")

    @property
    def fingerprint(self) -> str:
        """Names everything about the kernels that changes the bits of a result."""
        mode = "batch-invariant" if self.kernels.batch_invariant else "fast"
        arithmetic = ["fp8"] * self.kernels.fp8_arithmetic
        return " ".join([self.kernels.name, mode, self._hardware, *arithmetic, *sorted(self.fallbacks)])

    def check_ops(
        self, model: CausalLM, dtype: torch.dtype, lora_rank: int, cache_dtype: torch.dtype | None = None
    ) -> None:
        """Compares each Triton op with the reference on this device, at the model's shapes."""
        matrices = [each for layer in model.walk() for each in vars(layer).values() if isinstance(each, PackedWeight)]
        has_fp8_weights = any(fp8_span(part.quantized) for each in matrices for part in each.parts or [each])
        self.kernels.fp8_arithmetic &= has_fp8_weights and dtype != torch.float32
        if self.kernels.name != "triton" or not self._device.asynchronous:
            return  # on Triton's interpreter the check would take minutes
        from tokenwire_kernels.selfcheck import LatentShape, check_ops
        from tokenwire_kernels.triton import TritonKernels

        assert isinstance(self.kernels, TritonKernels)
        mlps, mixtures, routers = model.find(MLP), model.find(Experts), model.find(Router)
        latents = model.find(PagedLatentAttention)
        check = functools.partial(
            check_ops,
            self.kernels,
            dtype=dtype,
            heads=[layer.params for layer in model.find(PagedAttention)],
            hidden_size=model.config.hidden_size,
            intermediate_size=next((each.intermediate_size for each in mlps or mixtures), model.config.hidden_size),
            vocab_size=model.vocab_size,
            block_size=self._options.block_size,
            experts=routers[0].num_experts if routers else 0,
            experts_per_token=routers[0].top_k if routers else 0,
            routing=routers[0].params if routers else RoutingParams(),
            latents=[LatentShape(each.num_heads, each.latent_dim, each.width) for each in latents],
            indexers=[LatentShape(each.num_heads, each.width, each.width) for each in model.find(SparseIndexer)],
            pooling=[(each.rate, each.width, each.runs.bias.spec.columns) for each in model.find(Compressor)],
            streams=max((each.settings.count for each in model.find(HyperConnection)), default=0),
            recurrences=[layer.params for layer in model.find(Recurrence)],
            int8=model.quantization == "int8",
            lora_rank=lora_rank,
            matrices=matrices,
            cache_dtype=cache_dtype,
        )
        failures = check()
        if failures and self.kernels.fp8_arithmetic:
            self.kernels.fp8_arithmetic = False
            in_16_bits = check()
            if reasons := [reason for op, reason in failures.items() if op not in in_16_bits]:
                problem = f"FP8 arithmetic failed its self-check on {self._device.name}: {reasons[0]}"
                self.fall_back("fp8_arithmetic", problem, "FP8 weights are multiplied in 16 bits")
            self.kernels.fp8_arithmetic, failures = not reasons, in_16_bits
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

    def _choose(self, head_sizes: list[int], threads: int) -> Kernels:
        name, device = self._options.kernels, self._device
        if name == "auto":
            name = "cpu" if device.kind == "cpu" else "triton"
        if name == "cpu" and device.kind != "cpu":
            raise SetupError("--kernels cpu needs --device cpu")
        if name == "triton" and device.kind == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            raise SetupError("--kernels triton needs a GPU or, to try them slowly on a CPU, TRITON_INTERPRET=1")
        try:
            if name != "reference" and (odd := [size for size in head_sizes if size % 16]):
                raise _Unusable(f"the {name} kernels need a head size that is a multiple of 16, not {odd[0]}")
            if name == "cpu":
                return self._cpu(threads)
            if name == "triton":
                return self._triton()
        except _Unusable as problem:
            self.fall_back("all", str(problem), "the model runs on the slow reference kernels")
        return ReferenceKernels(device.torch)

    def _cpu(self, threads: int) -> Kernels:
        try:
            from tokenwire_kernels.cpu.choice import choose_kernels
        except ImportError:
            raise _Unusable("the C kernels were not built (install a C compiler, then reinstall tokenwire)") from None

        def report(path: str) -> None:
            problem = f"the cpu kernels' {path} path gave a wrong result in its self-check"
            self.fall_back(path, problem, "a slower one is used")

        kernels = choose_kernels(threads, self._options.cpu_arithmetic == "float32", report)
        if kernels is None:
            raise _Unusable("no path of the cpu kernels passed its self-check")
        kernels.bind_threads(self._placement)
        self._hardware = " ".join([kernels.isa, *kernels.arithmetic.fingerprint])
        details = [kernels.isa, *kernels.arithmetic.units, f"{threads} thread{'s' * (threads > 1)}"]
        if self._placement:
            details.append(f"bound to {len(set(map(frozenset, self._placement)))} of the NUMA nodes")
        self.description = f"the cpu kernels ({', '.join(details)})"
        return kernels

    def _triton(self) -> Kernels:
        try:
            from tokenwire_kernels.triton import TritonKernels

            fp8_arithmetic = self._options.fp8_arithmetic and self._device.multiplies_fp8
            kernels = TritonKernels(self._device.torch, self._options.deterministic, fp8_arithmetic)
        except Exception as error:  # its driver compiles a C file on first use, which fails in many ways
            raise _Unusable(
                f"Triton cannot start ({type(error).__name__}: {error}); it needs a C compiler, Python's headers "
                "and a writable TRITON_CACHE_DIR"
            ) from None
        self.description = "the triton kernels" + " (deterministic)" * self._options.deterministic
        return kernels


def _head_sizes(model: CausalLM) -> list[int]:
    return [
        *(layer.heads.head_dim for layer in model.find(PagedAttention)),
        *(layer.latent_dim for layer in model.find(PagedLatentAttention)),
        *(layer.width for layer in model.find(PagedLatents)),
        *(layer.heads.value_dim for layer in model.find(Recurrence)),
    ]


class _Unusable(Exception):
    """A kernel set cannot run here."""
