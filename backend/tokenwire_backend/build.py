"""Start-up: from flags to an engine that is ready to step.

Whatever can be refused is refused before the weights are fetched. Every rank builds a runner in the
same way; rank 0 alone puts an engine around it.
"""

import gc
import hashlib
import json
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from tokenwire._common.checkpoint import locate, read_model_files
from tokenwire._common.model_files import ModelFiles
from tokenwire.errors import SetupError
from tokenwire_backend import models, warmup
from tokenwire_backend.blocks import BlockPool
from tokenwire_backend.device import Device, device_kind, open_device
from tokenwire_backend.drafter import NgramDrafter
from tokenwire_backend.engine import Engine
from tokenwire_backend.intake import Intake
from tokenwire_backend.kernel_choice import KernelChoice
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel import Group, join_group
from tokenwire_backend.reader import Reader
from tokenwire_backend.runner import Capacity, Runner
from tokenwire_backend.sampling.custom import load_processors
from tokenwire_backend.sampling.grammar import GrammarCompiler
from tokenwire_backend.sampling.sampler import Sampler
from tokenwire_backend.scheduler import Scheduler
from tokenwire_backend.sizing import Budget, fit_context, size_text
from tokenwire_backend.stats import Stats
from tokenwire_kernels.cpu.threads import usable_cores
from tokenwire_kernels.ops import Kernels

log = logging.getLogger(__name__)

LoadDecoder = Callable[[Kernels, torch.dtype, int, int], models.Decoder]
"""Makes the decoder from the kernels, the dtype, the most tokens in a step, and the context length."""


@dataclass(frozen=True)
class Rank:
    """One rank's model, with its cache in place."""

    runner: Runner
    dtype: torch.dtype
    num_blocks: int
    max_model_len: int
    fallbacks: list[str]


@dataclass(frozen=True)
class Backend:
    engine: Engine
    rank: Rank
    files: ModelFiles
    digest: str


def build_backend(options: EngineOptions, device: Device | None = None) -> Backend:
    custom = load_processors(options.logits_processors)
    folder = locate(options.model, options.revision)
    spec = models.read_spec(folder)
    adapters = models.read_adapters(options.lora_modules, spec)
    pooling = models.read_pooling(folder)
    _check_options(options, spec)
    files = read_model_files(folder)
    vocab_size = min(_tokenizer_size(files), spec.vocab_size)
    folder = locate(options.model, options.revision, weights=True)
    with ThreadPoolExecutor(1) as background:
        give_up = threading.Event()
        weights_digest = background.submit(models.weights_digest, folder, adapters, give_up)
        try:
            rank = _load_rank(options, folder, spec, adapters, device)
        except BaseException:
            give_up.set()  # hashing a large model takes minutes
            raise

    eos_token_ids = frozenset(token for token in files.eos_token_ids if 0 <= token < vocab_size)
    intake = Intake(
        vocab_size=vocab_size,
        max_model_len=rank.max_model_len,
        eos_token_ids=eos_token_ids,
        adapters=tuple(adapter.name for adapter in adapters),
        pooling=pooling,
        can_generate=rank.runner.decoder.can_generate,
        grammars=GrammarCompiler(files.tokenizer_json, vocab_size, eos_token_ids),
        custom=custom,
    )
    context = rank.runner.capacity.max_len
    long_rope = any(layer.rope and layer.rope.is_long(context) for layer in spec.layers)
    identity = [weights_digest.result(), str(rank.dtype), options.quantization, long_rope, vars(pooling)]
    digest = hashlib.sha256(json.dumps(identity).encode() + files.to_bytes()).hexdigest()
    return Backend(assemble_engine(options, rank, intake), rank, files, digest)


def build_engine(options: EngineOptions, device: Device | None = None) -> Engine:
    return build_backend(options, device).engine


def follow(options: EngineOptions) -> None:
    """The whole life of a rank other than 0."""
    folder = locate(options.model, options.revision, weights=True)
    spec = models.read_spec(folder)
    rank = _load_rank(options, folder, spec, models.read_adapters(options.lora_modules, spec), None)
    settle_heap()
    rank.runner.follow()


def settle_heap() -> None:
    """Takes all that start-up made out of the collector's sight: a pass over it would stall a step for 0.1 s."""
    gc.freeze()
    gc.enable()


def assemble_engine(options: EngineOptions, rank: Rank, intake: Intake) -> Engine:
    runner, stats = rank.runner, Stats()
    pool = BlockPool(rank.num_blocks, options.block_size, prefix_caching=options.enable_prefix_caching)
    capacity = runner.capacity
    return Engine(
        intake=intake,
        scheduler=Scheduler(pool, stats, max_num_seqs=capacity.max_seqs, max_num_tokens=capacity.max_tokens),
        runner=runner,
        sampler=Sampler(runner.kernels, runner.device, intake.vocab_size),
        reader=Reader(runner, intake.pooling, intake.vocab_size),
        stats=stats,
        drafter=NgramDrafter(capacity.max_drafts) if capacity.max_drafts else None,
        overlap=runner.device.asynchronous,
        steps_per_flush=options.num_scheduler_steps,
    )


def build_rank(
    options: EngineOptions, spec: models.ModelSpec, device: Device, group: Group, load: LoadDecoder, lora_rank: int = 0
) -> Rank:
    context = options.max_model_len or spec.max_positions
    dtype = _dtype(options, spec, device)
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", group.size))  # ranks on this machine
    threads = options.threads or max(1, usable_cores() // neighbours)
    choice = KernelChoice(options, device, spec, threads)
    budget = Budget(device, options, sharers=neighbours if device.kind == "cpu" else 1)
    budget.reserve_weights(models.weight_bytes(spec, dtype, options.quantization == "int8", group.size))

    max_tokens = options.max_num_batched_tokens or (512 if device.kind == "cpu" else 4096)
    capacity = Capacity(
        max_tokens, min(options.max_num_seqs, max_tokens), context, options.block_size, options.num_speculative_tokens
    )
    # Torch's threads convert weights and run the reference. Anywhere else they would only take cores from others.
    torch.set_num_threads(1 if choice.kernels.name == "cpu" else threads)
    decoder = load(choice.kernels, dtype, max_tokens, context)
    if choice.kernels.name == "triton":
        torch.set_num_threads(1)
    choice.check_ops(decoder, dtype, lora_rank)
    runner = Runner(decoder, choice.kernels, device, group, capacity, eager=options.enforce_eager)
    group.before_close = runner.drop_graphs
    sampler = Sampler(choice.kernels, device, spec.vocab_size)

    token_bytes = sum(2 * heads.num_kv_heads * heads.head_dim * dtype.itemsize for heads in decoder.heads)
    block_bytes = token_bytes * options.block_size
    runner.allocate_cache(1, dtype)
    num_blocks = group.minimum(budget.cache_blocks(block_bytes, context, lambda: warmup.largest_step(runner, sampler)))
    max_model_len = fit_context(options, context, num_blocks, block_bytes)
    runner.allocate_cache(num_blocks, dtype)
    if device.asynchronous:
        warmup.warm_up(runner, sampler, num_blocks)
        if not options.enforce_eager and group.minimum(int(choice.capturable)):
            capture_graphs(runner, choice, num_blocks)

    if group.rank == 0:
        weights = str(dtype).removeprefix("torch.") + f" with {options.quantization} weights" * bool(
            options.quantization
        )
        ranks = f", {group.size} ranks" * (group.size > 1)
        graphs = f", {runner.num_graphs} CUDA graphs" * device.asynchronous
        log.info("Running %s on %s with %s%s%s", weights, device.name, choice.description, ranks, graphs)
        cache = (
            f"{num_blocks * options.block_size} tokens in {num_blocks} blocks ({size_text(num_blocks * block_bytes)})"
        )
        log.info("The cache holds %s; the context is %d tokens", cache, max_model_len)
        if max_model_len < context:
            log.warning("The context shrank from the model's %d tokens to %d to fit the cache", context, max_model_len)
    return Rank(runner, dtype, num_blocks, max_model_len, choice.fallbacks)


def _check_options(options: EngineOptions, spec: models.ModelSpec) -> None:
    if options.block_size & (options.block_size - 1):
        raise SetupError(f"--block-size must be a power of two, not {options.block_size}")
    if (options.max_model_len or 0) > spec.max_positions:
        raise SetupError(
            f"--max-model-len {options.max_model_len} is more than the model's {spec.max_positions} positions"
        )
    device_kind(options.device, options.kernels)
    models.check_split(spec, options.tensor_parallel_size)


def _tokenizer_size(files: ModelFiles) -> int:
    tokenizer = json.loads(files.tokenizer_json)
    vocabulary = tokenizer["model"]["vocab"]  # a list for a unigram model
    highest = max(vocabulary.values()) if isinstance(vocabulary, dict) else len(vocabulary) - 1
    return int(max([highest, *(token["id"] for token in tokenizer["added_tokens"])])) + 1


def _load_rank(
    options: EngineOptions, folder: Path, spec: models.ModelSpec, adapters: list[models.Adapter], device: Device | None
) -> Rank:
    kind = device.kind if device else device_kind(options.device, options.kernels)
    group = join_group(options, kind)

    def load(kernels: Kernels, dtype: torch.dtype, max_tokens: int, context: int) -> models.Decoder:
        return models.load_decoder(
            folder,
            spec,
            kernels,
            group,
            dtype=dtype,
            int8=options.quantization == "int8",
            adapters=adapters,
            max_tokens=max_tokens,
            max_model_len=context,
        )

    try:
        lora_rank = max((adapter.rank for adapter in adapters), default=0)
        return build_rank(options, spec, device or open_device(kind, group.local_rank), group, load, lora_rank)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise SetupError(
            "memory ran out at start-up: lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs, "
            f"or try --quantization int8 ({str(error).splitlines()[0] if str(error) else 'no detail'})"
        ) from None


def _dtype(options: EngineOptions, spec: models.ModelSpec, device: Device) -> torch.dtype:
    if options.dtype != "auto":
        dtype: torch.dtype = getattr(torch, options.dtype)
        if not device.supports(dtype):
            raise SetupError(f"{device.name} cannot compute in {options.dtype}: use --dtype float16")
        return dtype
    # As elsewhere, a GPU runs an fp32 checkpoint in 16 bits: in fp32 it would have no tensor cores.
    dtype = torch.bfloat16 if device.kind == "cuda" and spec.dtype == torch.float32 else spec.dtype
    return dtype if device.supports(dtype) else torch.float16


def capture_graphs(runner: Runner, choice: KernelChoice, num_blocks: int) -> None:
    problem: str | None = None
    try:
        runner.capture_graphs()
    except Exception as error:
        if runner.group.size > 1:
            raise  # the other ranks are somewhere else in their collectives
        problem = f"capture failed: {error}"
    problem = problem or warmup.check_graphs(runner, num_blocks)
    if not runner.group.minimum(int(problem is None)):
        runner.drop_graphs()
        reason = problem or "on another rank"
        choice.fall_back("cuda_graphs", f"CUDA graphs failed their self-check: {reason}", "steps run eagerly")
