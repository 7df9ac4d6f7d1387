"""What start-up would decide for a model, worked out by start-up's own functions with no weights and no tokenizer.

What no machine could serve raises SetupError. What only this machine cannot is a note in the report.
"""

from dataclasses import dataclass

import torch

from tokenwire.errors import SetupError
from tokenwire_backend.models import CausalLM, build_model, build_share
from tokenwire_backend.models.fallback import TransformersConfig
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel.launch import layout_flags
from tokenwire_backend.plan import plan_model
from tokenwire_backend.runtime.device import Device, MemoryInfo, device_kind, gpu_count, open_device, unused_gpu_note
from tokenwire_backend.runtime.kernel_choice import KernelChoice
from tokenwire_backend.runtime.sizing import MemoryBudget, count_state_slots, fit_context
from tokenwire_backend.runtime.worker import choose_cache_dtype, choose_dtype, lora_capacity, step_limits
from tokenwire_backend.sampling.custom import load_processors


@dataclass
class ModelReport:
    """Each size is that of the rank where it is largest."""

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
    kernels: str = ""  # empty if this machine lacks the device
    is_encoder: bool = False
    state_bytes_per_sequence: int = 0  # of recurrent state
    state_slots: int = 0  # for running sequences, their drafts and saved prefixes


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
    config, last_rank = plan.config, options.tensor_parallel_size - 1  # which gets the larger part of an uneven split
    stages = [build_share(config, options, stage, last_rank) for stage in range(options.pipeline_parallel_size)]
    model = stages[-1]
    obstacle = None
    try:
        device = open_device(device_kind(options.device, options.kernels), 0)
    except SetupError as error:
        device, obstacle = _LimitlessDevice("cuda"), str(error)
    dtype = choose_dtype(options, config, device)
    lora = lora_capacity(options, plan.adapters)
    sizes = [
        each.weight_bytes(dtype, options.quantization) + lora.num_bytes(each.own_weights, dtype) for each in stages
    ]
    if draft := plan.draft_config:
        draft_dtype = choose_dtype(options, draft, device)
        sizes[-1] += build_model(draft).weight_bytes(draft_dtype, options.speculative_model_quantization)
    context, state_slots = _what_fits(options, stages, dtype, _LimitlessDevice(device.kind))
    report = ModelReport(
        model=options.model,
        implementation="transformers" if isinstance(config, TransformersConfig) else "native",
        architecture=(config.module_class if isinstance(config, TransformersConfig) else type(model)).__name__,
        dtype=str(dtype).removeprefix("torch."),
        quantization=stored.method if (stored := model.config.quantization).layouts else options.quantization,
        ranks=options.world_size,
        weight_bytes=max(sizes),
        cache_bytes_per_token=max(each.cache_bytes_per_token(choose_cache_dtype(options, dtype)) for each in stages),
        max_model_len=context,
        device=device.name,
        notes=plan.notes,
        is_encoder=model.is_encoder,
        state_bytes_per_sequence=max(each.state_bytes for each in stages),
        state_slots=state_slots,
    )
    if no_gpu := unused_gpu_note(options.device, options.kernels):
        report.notes.append(no_gpu)
    if obstacle is None:
        report.kernels = KernelChoice(options, device, model, threads=1).kernels.name
        report.device += f", with the {report.kernels} kernels"
        obstacle = _check_machine(options, stages, dtype, device, report)
    if obstacle:
        report.fits_here = False
        report.notes.append(f"on this machine, {obstacle}")
    return report


def _check_machine(
    options: EngineOptions, stages: list[CausalLM], dtype: torch.dtype, device: Device, report: ModelReport
) -> str | None:
    """Adds notes to the report, and returns what would stop start-up here."""
    ranks, flags = report.ranks, layout_flags(options)
    if device.kind == "cuda" and ranks > gpu_count():
        return f"{flags} needs more than the {gpu_count()} visible GPUs, or torchrun"
    if device.kind == "cpu" and ranks > 1:
        report.notes.append(f"{flags} has no GPUs to use here, so the ranks would share the CPU")
    try:
        context, state_slots = _what_fits(options, stages, dtype, device)
    except SetupError as error:
        return str(error)
    if context < report.max_model_len:
        report.notes.append(f"on this machine, the context would shrink to {context} tokens to fit the cache")
    if state_slots < report.state_slots:
        report.notes.append(f"on this machine, only {state_slots} slots of recurrent state would fit")
    if device.asynchronous:
        report.notes.append("a step and its CUDA graphs need memory too, which only start-up can measure")
    return None


def _what_fits(options: EngineOptions, stages: list[CausalLM], dtype: torch.dtype, device: Device) -> tuple[int, int]:
    """The context, and the slots of recurrent state, that every stage has room for."""
    limits, budgets, slots = step_limits(options, stages[0], device.kind), [], []
    for model in stages:
        budgets.append(MemoryBudget(device, options, sharers=options.world_size if device.kind == "cpu" else 1))
        budgets[-1].reserve_weights(model.weight_bytes(dtype, options.quantization))
        if model.state_bytes:
            slots.append(count_state_slots(device, limits, model.state_bytes))
    num_states, blocks, block_bytes = min(slots, default=0), [], []
    for model, budget in zip(stages, budgets, strict=True):
        device.untouched_bytes = num_states * model.state_bytes
        block_bytes.append(options.block_size * model.cache_bytes_per_token(choose_cache_dtype(options, dtype)))
        blocks.append(budget.cache_blocks(block_bytes[-1], limits.max_len, None))
    return fit_context(options, limits.max_len, min(blocks), max(block_bytes)), num_states
