"""What start-up would decide for a model, worked out by start-up's own functions with no weights and no tokenizer.

What no machine could serve raises SetupError. What only this machine cannot is a note in the report.
"""

from dataclasses import dataclass

import torch

from tokenwire.errors import SetupError
from tokenwire_backend.models import CausalLM, build_model
from tokenwire_backend.models.fallback import TransformersConfig
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.plan import plan_model
from tokenwire_backend.runtime.device import Device, MemoryInfo, device_kind, gpu_count, open_device, unused_gpu_note
from tokenwire_backend.runtime.kernel_choice import KernelChoice
from tokenwire_backend.runtime.sizing import MemoryBudget, fit_context
from tokenwire_backend.runtime.worker import choose_cache_dtype, choose_dtype, lora_capacity, step_limits
from tokenwire_backend.sampling.custom import load_processors


@dataclass
class ModelReport:
    """Sizes are for one rank."""

    model: str
    implementation: str
    architecture: str
    dtype: str
    quantization: str | None
    ranks: int
    weight_bytes: int  # with the slots for adapters and the draft model
    cache_bytes_per_token: int
    max_model_len: int
    device: str
    notes: list[str]
    fits_here: bool = True


class _LimitlessDevice(Device):
    """A size that fails here is wrong on every machine. It also stands in for a GPU that this machine lacks."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = self.name = kind

    def memory(self) -> MemoryInfo:
        return MemoryInfo(1 << 60, 1 << 60)


def inspect_model(options: EngineOptions) -> ModelReport:
    load_processors(options.logits_processors)
    plan = plan_model(options)
    config, ranks = plan.config, options.tensor_parallel_size
    model = build_model(config, num_ranks=ranks)
    obstacle = None
    try:
        device = open_device(device_kind(options.device, options.kernels), 0)
    except SetupError as error:
        device, obstacle = _LimitlessDevice("cuda"), str(error)
    dtype = choose_dtype(options, config, device)
    other_bytes = lora_capacity(options, plan.adapters).num_bytes(model.weight_map, dtype)
    if draft := plan.draft_config:
        draft_dtype = choose_dtype(options, draft, device)
        other_bytes += build_model(draft).weight_bytes(draft_dtype, options.speculative_model_quantization)
    report = ModelReport(
        model=options.model,
        implementation="transformers" if isinstance(config, TransformersConfig) else "native",
        architecture=(config.module_class if isinstance(config, TransformersConfig) else type(model)).__name__,
        dtype=str(dtype).removeprefix("torch."),
        quantization=stored.method if (stored := model.config.quantization).layouts else options.quantization,
        ranks=ranks,
        weight_bytes=model.weight_bytes(dtype, options.quantization) + other_bytes,
        cache_bytes_per_token=model.cache_bytes_per_token(choose_cache_dtype(options, dtype)),
        max_model_len=_context_that_fits(options, model, dtype, _LimitlessDevice(device.kind)),
        device=device.name,
        notes=plan.notes,
    )
    if no_gpu := unused_gpu_note(options.device, options.kernels):
        report.notes.append(no_gpu)
    if obstacle is None:
        report.device += f", with the {KernelChoice(options, device, model, threads=1).kernels.name} kernels"
        obstacle = _check_machine(options, model, dtype, device, report)
    if obstacle:
        report.fits_here = False
        report.notes.append(f"on this machine, {obstacle}")
    return report


def _check_machine(
    options: EngineOptions, model: CausalLM, dtype: torch.dtype, device: Device, report: ModelReport
) -> str | None:
    """Adds notes to the report, and returns what would stop start-up here."""
    ranks = report.ranks
    if device.kind == "cuda" and ranks > gpu_count():
        return f"--tensor-parallel-size {ranks} needs more than the {gpu_count()} visible GPUs, or torchrun"
    if device.kind == "cpu" and ranks > 1:
        report.notes.append(f"--tensor-parallel-size {ranks} has no GPUs to use here, so the ranks would share the CPU")
    try:
        context = _context_that_fits(options, model, dtype, device)
    except SetupError as error:
        return str(error)
    if context < report.max_model_len:
        report.notes.append(f"on this machine, the context would shrink to {context} tokens to fit the cache")
    if device.asynchronous:
        report.notes.append("a step and its CUDA graphs need memory too, which only start-up can measure")
    return None


def _context_that_fits(options: EngineOptions, model: CausalLM, dtype: torch.dtype, device: Device) -> int:
    budget = MemoryBudget(device, options, sharers=options.tensor_parallel_size if device.kind == "cpu" else 1)
    budget.reserve_weights(model.weight_bytes(dtype, options.quantization))
    block_bytes = options.block_size * model.cache_bytes_per_token(choose_cache_dtype(options, dtype))
    context = step_limits(options, model, device.kind).max_len
    return fit_context(options, context, budget.cache_blocks(block_bytes, context, None), block_bytes)
