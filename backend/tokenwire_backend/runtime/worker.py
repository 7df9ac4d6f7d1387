"""Starts one rank: chooses the kernels, loads the weights, sizes the cache, warms up and captures graphs."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import torch

from tokenwire.errors import SetupError
from tokenwire_backend.layers import Experts
from tokenwire_backend.models import CausalLM, ModelConfig, build_share, load_weights
from tokenwire_backend.models.fallback import TransformersModel
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_backend.runtime import warmup
from tokenwire_backend.runtime.device import Device
from tokenwire_backend.runtime.fallback_check import check_against_module
from tokenwire_backend.runtime.inputs import StepLimits
from tokenwire_backend.runtime.kernel_choice import KernelChoice
from tokenwire_backend.runtime.runner import ModelRunner
from tokenwire_backend.runtime.sizing import MemoryBudget, fit_context, format_bytes
from tokenwire_backend.sampling.sampler import Sampler
from tokenwire_backend.weights.adapter_weights import LoraCapacity
from tokenwire_backend.weights.adapters import LoraAdapter
from tokenwire_kernels.cpu.threads import numa_placement, usable_cores

log = logging.getLogger(__name__)

_DEFAULT_LORA_SLOTS = 4
_DEFAULT_LORA_RANK = 16


@dataclass(frozen=True)
class ModelWorker:
    """One rank's model, loaded and with its cache allocated."""

    runner: ModelRunner
    dtype: torch.dtype
    num_blocks: int
    max_model_len: int
    fallbacks: Sequence[str] = ()  # the parts that run a slower way than they should
    lora: LoraCapacity = LoraCapacity()
    fingerprint: str = ""  # workers with the same model digest and the same fingerprint compute the same bits


def start_worker(
    options: EngineOptions,
    config: ModelConfig,
    folder: Path | None,
    device: Device,
    group: TensorParallelGroup,
    adapters: Sequence[LoraAdapter] = (),
    spare_tokens: int = 0,
) -> ModelWorker:
    """Every rank calls this with the same flags. With no `folder`, the weights are random."""
    model = build_share(config, options, group.stage, group.rank_in_stage)
    if isinstance(model, TransformersModel):
        options = replace(options, enforce_eager=True)
    dtype = choose_dtype(options, config, device)
    cache_dtype = choose_cache_dtype(options, dtype)
    limits = step_limits(options, model, device.kind, spare_tokens)
    lora = lora_capacity(options, adapters)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", group.size))
    threads = options.threads or max(1, usable_cores() // local_ranks)
    choice = KernelChoice(options, device, model, threads, numa_placement(threads, group.local_rank, local_ranks))
    kernels = choice.kernels
    budget = MemoryBudget(device, options, sharers=local_ranks if device.kind == "cpu" else 1)

    # torch's own threads convert weights and run the reference kernels. Beside other kernels they only take cores.
    torch.set_num_threads(1 if kernels.name == "cpu" else threads)
    load_weights(
        model,
        folder,
        kernels,
        group,
        dtype=dtype,
        quantization=options.quantization,
        lora=lora,
        max_tokens=limits.max_tokens,
        max_model_len=limits.max_len,
        padded_steps=device.asynchronous,
        reserve=budget.reserve_weights,
    )
    if kernels.name == "triton":
        torch.set_num_threads(1)
    choice.check_ops(model, dtype, max([lora.max_rank, *(adapter.rank for adapter in adapters)]), cache_dtype)
    group.barrier()  # ranks load at their own pace, and rank 0 may first have loaded a draft model or a vision tower
    runner = ModelRunner(model, kernels, device, group, limits, eager=options.enforce_eager)
    group.before_close = runner.graphs.clear
    if isinstance(model, TransformersModel):
        check_against_module(runner, model)
    sampler = Sampler(kernels, device, model.vocab_size)

    block_bytes = options.block_size * model.cache_bytes_per_token(cache_dtype)
    runner.allocate_cache(1, cache_dtype)  # enough to profile a step
    fitting = budget.cache_blocks(block_bytes, limits.max_len, lambda: warmup.largest_step(runner, sampler))
    if model.is_encoder:  # its cache holds one step
        fitting = min(fitting, limits.max_tokens // options.block_size + limits.max_seqs)
    num_blocks = group.all_reduce_min(fitting)
    block_bytes = group.all_reduce_max(block_bytes)
    max_model_len = fit_context(options, limits.max_len, num_blocks, block_bytes)
    runner.allocate_cache(num_blocks, cache_dtype)
    if device.asynchronous:
        captures = not options.enforce_eager and not model.is_encoder
        if group.rank == 0:
            log.info("Warming up: compiling kernels%s", " and capturing CUDA graphs" * captures)
        warmup.warm_up(runner, sampler, num_blocks)
        if captures and group.all_reduce_min(int(choice.capturable)):
            capture_graphs(runner, choice, num_blocks)

    fingerprint = f"{choice.fingerprint} tp={group.stage_size}"
    fingerprint += f" pp={group.num_stages}" * (group.num_stages > 1) + " ep" * _has_whole_experts(model)
    if isinstance(model, TransformersModel):
        fingerprint += f" transformers={version('transformers')} torch={version('torch')}"
    worker = ModelWorker(runner, dtype, num_blocks, max_model_len, choice.fallbacks, lora, fingerprint)
    if group.rank == 0:
        _log_setup(worker, options, choice, block_bytes)
    return worker


def choose_dtype(options: EngineOptions, config: ModelConfig, device: Device) -> torch.dtype:
    if options.dtype != "auto":
        dtype: torch.dtype = getattr(torch, options.dtype)
        if not device.supports(dtype):
            raise SetupError(f"{device.name} cannot compute in {options.dtype}: use --dtype float16")
        return dtype
    # A GPU runs an fp32 checkpoint in 16 bits, as vLLM does: fp32 could not use its tensor cores.
    dtype = torch.bfloat16 if device.kind == "cuda" and config.dtype == torch.float32 else config.dtype
    return dtype if device.supports(dtype) else torch.float16


def choose_cache_dtype(options: EngineOptions, dtype: torch.dtype) -> torch.dtype:
    return dtype if options.kv_cache_dtype == "auto" else torch.float8_e4m3fn


def lora_capacity(options: EngineOptions, adapters: Sequence[LoraAdapter]) -> LoraCapacity:
    """Room for adapters that come later is kept only if the admin API is on and a flag asks for LoRA."""
    wants_lora = options.enable_lora or options.max_loras or options.max_lora_rank or adapters
    if not (options.enable_admin_api and wants_lora):
        return LoraCapacity(min(len(adapters), options.max_loras or len(adapters)), adapters)
    rank = options.max_lora_rank or max([_DEFAULT_LORA_RANK, *(adapter.rank for adapter in adapters)])
    return LoraCapacity(options.max_loras or max(_DEFAULT_LORA_SLOTS, len(adapters)), adapters, rank)


def step_limits(options: EngineOptions, model: CausalLM, device_kind: str, spare_tokens: int = 0) -> StepLimits:
    max_tokens = options.max_num_batched_tokens or (512 if device_kind == "cpu" else 4096)
    max_len = options.max_model_len or model.default_positions
    if model.is_encoder:  # a prompt runs in one step
        max_tokens = max(max_tokens, max_len)
    return StepLimits(
        max_tokens=max_tokens + spare_tokens,
        max_seqs=min(options.max_num_seqs, max_tokens),
        max_len=max_len,
        block_size=options.block_size,
        max_drafts=options.max_drafts,
        spare_tokens=spare_tokens,
    )


def capture_graphs(runner: ModelRunner, choice: KernelChoice, num_blocks: int) -> None:
    """Captures and checks the graphs. If that fails on any rank, every rank falls back to eager steps."""
    problem: str | None = None
    try:
        runner.capture_graphs()
    except Exception as error:
        if runner.group.size > 1:
            raise  # the other ranks are waiting in a collective that this one will never reach
        problem = f"capture failed: {error}"
    problem = problem or warmup.check_graphs(runner, num_blocks)
    if not runner.group.all_reduce_min(int(problem is None)):
        runner.graphs.clear()
        reason = problem or "on another rank"
        choice.fall_back("cuda_graphs", f"CUDA graphs failed their self-check: {reason}", "steps run eagerly")


def _has_whole_experts(model: CausalLM) -> bool:
    return any(isinstance(layer, Experts) and layer.own for layer in model.walk_every_stage())


def _log_setup(worker: ModelWorker, options: EngineOptions, choice: KernelChoice, block_bytes: int) -> None:
    runner, num_blocks = worker.runner, worker.num_blocks
    weights, details = str(worker.dtype).removeprefix("torch."), choice.description
    if runner.model.quantization:
        weights += f" with {runner.model.quantization} weights"
    if runner.kernels.fp8_arithmetic:
        details += ", FP8 arithmetic"
    if options.kv_cache_dtype != "auto":
        details += ", an fp8 cache"
    if runner.group.size > 1:
        details += f", {runner.group.size} ranks"
    if runner.group.num_stages > 1:
        details += f" in {runner.group.num_stages} stages"
    if _has_whole_experts(runner.model):
        details += " with whole experts"
    if runner.device.asynchronous:
        details += f", {len(runner.graphs)} CUDA graphs"
    log.info("Running %s on %s with %s", weights, runner.device.name, details)
    cache = (
        f"{num_blocks * options.block_size} tokens in {num_blocks} blocks ({format_bytes(num_blocks * block_bytes)})"
    )
    log.info("The cache holds %s; the context is %d tokens", cache, worker.max_model_len)
    if worker.max_model_len < runner.limits.max_len:
        lengths = runner.limits.max_len, worker.max_model_len
        log.warning("The context shrank from the model's %d tokens to %d to fit the cache", *lengths)
