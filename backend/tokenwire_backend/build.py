"""Start-up: from flags to an engine that is ready to step.

Whatever can be refused is refused before the weights are downloaded. Every rank starts a worker in the
same way, and rank 0 alone puts an engine around its own.
"""

import gc
import hashlib
import json
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer

from tokenwire._common.checkpoint import locate, read_config_json
from tokenwire._common.model_files import ModelFiles
from tokenwire.errors import SetupError
from tokenwire_backend.cache.manager import CacheManager
from tokenwire_backend.engine.adapter_registry import AdapterRegistry
from tokenwire_backend.engine.encoder_scheduler import EncoderScheduler
from tokenwire_backend.engine.input_processor import InputProcessor
from tokenwire_backend.engine.loop import Engine
from tokenwire_backend.engine.pipeline import PipelinedEngine, PipelineScheduler
from tokenwire_backend.engine.scheduler import Scheduler
from tokenwire_backend.engine.stats import EngineStats
from tokenwire_backend.models import CausalLM
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel import join_group
from tokenwire_backend.plan import ModelPlan, plan_model
from tokenwire_backend.runtime.device import Device, device_kind, open_device, unused_gpu_note
from tokenwire_backend.runtime.pooler import Pooler
from tokenwire_backend.runtime.worker import ModelWorker, choose_dtype, start_worker
from tokenwire_backend.sampling.custom import load_processors
from tokenwire_backend.sampling.grammar import GrammarCompiler
from tokenwire_backend.sampling.prompt_logprobs import PromptScorer
from tokenwire_backend.sampling.sampler import Sampler
from tokenwire_backend.sampling.setup import SamplingSetup
from tokenwire_backend.speculation.draft_model import DraftModelProposer
from tokenwire_backend.speculation.draft_setup import start_draft_worker
from tokenwire_backend.speculation.ngram import NgramProposer
from tokenwire_backend.speculation.speculator import Speculator
from tokenwire_backend.speculation.throttle import DraftThrottle
from tokenwire_backend.vision.setup import Vision, load_vision, mutual_tokens
from tokenwire_backend.weights.digest import weights_digest
from tokenwire_backend.weights.loaded_adapter import LoadedAdapter, load_adapter
from tokenwire_backend.weights.served_files import read_served_files

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    engine: Engine
    worker: ModelWorker
    files: ModelFiles
    digest: str  # identifies the model: its weights, adapters, tokenizer, dtype and quantization
    digest_with: Callable[[Path], str]  # the digest that it would have with the weights in another folder
    vision: Vision | None = None


def build_backend(options: EngineOptions, device: Device | None = None) -> Backend:
    custom_processors = load_processors(options.logits_processors)
    device_kind(options.device, options.kernels)  # a missing GPU is reported before any download
    if device is None and (no_gpu := unused_gpu_note(options.device, options.kernels)):
        log.warning("%s", no_gpu)
    log.info("Reading the config and the tokenizer of %s", options.model)
    plan = plan_model(options)
    for note in plan.notes:
        log.warning("%s", note)
    files = read_served_files(options, plan.folder)
    folder = _locate_weights(options)
    adapters = [load_adapter(adapter) for adapter in plan.adapters]
    log.info("Loading the weights" if folder else "Making random weights, so replies will be nonsense")
    with ThreadPoolExecutor(1) as background:
        abandoned = threading.Event()
        weights_hash = background.submit(_hash_weights, plan, folder, adapters, abandoned)
        try:
            worker, draft_worker, vision = _join_and_load(options, plan, folder, device, files)
        except BaseException:
            abandoned.set()  # hashing a large model takes minutes
            raise
        if not weights_hash.done():
            log.info("Hashing the weights, which identifies the model")

    model, pooling = worker.runner.model, plan.pooling
    vocab_size = min(_tokenizer_size(files), model.vocab_size)
    eos_token_ids = frozenset(token for token in files.eos_token_ids if 0 <= token < vocab_size)
    input_processor = InputProcessor(
        vocab_size=vocab_size,
        max_model_len=worker.max_model_len,
        eos_token_ids=eos_token_ids,
        adapters=AdapterRegistry(adapters),
        tasks=model.tasks,
        pooling=pooling,
        sampling=SamplingSetup(GrammarCompiler(files.tokenizer_json, vocab_size, eos_token_ids), custom_processors),
        image_traits=vision.traits if vision else None,
        has_token_types=model.num_token_types > 1,
    )
    # Batch runs resume by the digest, so this list must stay as it is.
    identity = [str(worker.dtype), model.quantization, model.rope_variant, pooling.identity]
    if model.quantization and plan.config.quantization.layouts:
        identity.append(json.dumps(plan.config.quantization.settings, sort_keys=True))
    if options.hf_overrides:
        identity.append(json.dumps(options.hf_overrides, sort_keys=True))
    if options.kv_cache_dtype != "auto":
        identity.append("fp8 cache")
    if vision and options.mm_processor_kwargs:
        identity.append(json.dumps(options.mm_processor_kwargs, sort_keys=True))

    def digest(weights: str) -> str:
        return hashlib.sha256(json.dumps([weights, *identity]).encode() + files.to_bytes()).hexdigest()

    engine = assemble_engine(options, worker, input_processor, draft_worker, _head_token_ids(model, files))
    return Backend(
        engine, worker, files, digest(weights_hash.result()), lambda new: digest(weights_digest(new, adapters)), vision
    )


def build_engine(options: EngineOptions, device: Device | None = None) -> Engine:
    return build_backend(options, device).engine


def run_follower(options: EngineOptions) -> None:
    """The whole life of a rank other than 0."""
    worker, *_ = _join_and_load(options, plan_model(options), _locate_weights(options), None, None)
    freeze_heap()
    worker.runner.follow()


def freeze_heap() -> None:
    """Hides the objects made at start-up from the garbage collector. A pass over them would stall a step for 0.1 s."""
    gc.freeze()
    gc.enable()


def assemble_engine(
    options: EngineOptions,
    worker: ModelWorker,
    input_processor: InputProcessor,
    draft_worker: ModelWorker | None = None,
    head_token_ids: Sequence[int] = (),
) -> Engine:
    runner, limits, stats = worker.runner, worker.runner.limits, EngineStats()
    is_encoder, stages = runner.model.is_encoder, runner.group.num_stages
    cache = CacheManager(
        worker.num_blocks, options.block_size, prefix_caching=options.enable_prefix_caching and not is_encoder
    )
    speculator = None
    if draft_worker:
        proposer = DraftModelProposer(draft_worker, input_processor.vocab_size, limits.max_drafts)
        speculator = Speculator(proposer, stats, DraftThrottle(limits.max_drafts))
    elif limits.max_drafts:
        speculator = Speculator(NgramProposer(limits.max_drafts), stats)
    new_engine: Callable[..., Engine] = Engine
    new_scheduler: Callable[..., Scheduler] = EncoderScheduler if is_encoder else Scheduler
    if stages > 1:
        new_engine, new_scheduler = (
            partial(PipelinedEngine, depth=stages),
            partial(PipelineScheduler, num_stages=stages),
        )
        if speculator:  # no sequence is planned with a token in flight, so a step in flight need stop no proposer
            speculator.proposer.drafts_ahead = True
    return new_engine(
        input_processor=input_processor,
        scheduler=new_scheduler(
            cache,
            stats,
            max_num_seqs=limits.max_seqs,
            max_num_tokens=limits.max_tokens - limits.spare_tokens,
            spare_tokens=limits.spare_tokens,
            attention_break_even=runner.model.attention_break_even,
            num_adapter_slots=worker.lora.num_slots,
        ),
        runner=runner,
        sampler=Sampler(runner.kernels, runner.device, input_processor.vocab_size),
        prompt_readers={
            "generate": PromptScorer(runner, input_processor.vocab_size),
            "pool": Pooler(runner, input_processor.pooling, runner.model.classifier, head_token_ids),
        },
        stats=stats,
        speculator=speculator,
        overlap=runner.device.asynchronous and stages == 1,
        steps_per_flush=options.num_scheduler_steps,
    )


def _head_token_ids(model: CausalLM, files: ModelFiles) -> list[int]:
    if not (model.classifier and model.classifier.tokens):
        return []
    tokenizer, token_ids = Tokenizer.from_str(files.tokenizer_json), []
    for token in model.classifier.tokens:
        if (token_id := tokenizer.token_to_id(token)) is None or token_id >= model.vocab_size:
            raise SetupError(f"classifier_from_token names {token!r}, which is not one token of this model")
        token_ids.append(token_id)
    return token_ids


def _locate_weights(options: EngineOptions) -> Path | None:
    """None stands for random weights."""
    return None if options.load_format == "dummy" else locate(options.model, options.revision, weights=True)


def _hash_weights(
    plan: ModelPlan, folder: Path | None, adapters: list[LoadedAdapter], abandoned: threading.Event
) -> str:
    if folder is None:  # random weights depend on the config alone
        return json.dumps(["dummy", read_config_json(plan.folder)], sort_keys=True)
    return weights_digest(folder, adapters, abandoned)


def _tokenizer_size(files: ModelFiles) -> int:
    tokenizer = json.loads(files.tokenizer_json)
    vocabulary = tokenizer["model"]["vocab"]  # a list for a unigram model
    highest = max(vocabulary.values()) if isinstance(vocabulary, dict) else len(vocabulary) - 1
    return int(max([highest, *(token["id"] for token in tokenizer["added_tokens"])])) + 1


def _join_and_load(
    options: EngineOptions, plan: ModelPlan, folder: Path | None, device: Device | None, files: ModelFiles | None
) -> tuple[ModelWorker, ModelWorker | None, Vision | None]:
    """This rank's worker, the draft model's, and the vision tower. Only rank 0 has `files`, and those two."""
    kind = device.kind if device else device_kind(options.device, options.kernels)
    group = join_group(options, kind)
    try:
        device = device or open_device(kind, group.local_rank)
        before, draft_worker, vision = device.memory(), None, None
        if plan.draft_config and files:
            draft_worker = start_draft_worker(options, plan.draft_config, files, device)
        if plan.reads_images and files:
            vision = load_vision(options, plan.folder, folder, choose_dtype(options, plan.config, device), device)
        if draft_worker or vision:
            share = max(before.free - device.memory().free, 0) / before.total
            options = replace(options, gpu_memory_utilization=round(options.gpu_memory_utilization - share, 3))
        spare_tokens = mutual_tokens(options, plan.folder) if plan.reads_images else 0
        worker = start_worker(options, plan.config, folder, device, group, plan.adapters, spare_tokens)
        return worker, draft_worker, vision
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise SetupError(
            "memory ran out at start-up: lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs, "
            f"or try --quantization int8 ({str(error).splitlines()[0] if str(error) else 'no detail'})"
        ) from None
