"""Checks and starts the draft model that --speculative-model names."""

import json
import logging

from tokenwire._common.checkpoint import has_tokenizer, locate, read_model_files
from tokenwire._common.model_files import ModelFiles
from tokenwire.errors import SetupError
from tokenwire_backend.models import ModelConfig, build_model, read_config
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_backend.runtime.device import Device
from tokenwire_backend.runtime.worker import ModelWorker, start_worker
from tokenwire_backend.weights.formats import check_quantization_flag

log = logging.getLogger(__name__)

_CACHE_TOKENS = 32768  # drafts pay only while few sequences run, so the draft model's cache is small
_MIN_SHARED_TOKENS = 0.9  # sizes of one family may differ in their special tokens
_SHARED_OPTIONS = (
    "dtype",
    "kernels",
    "threads",
    "cpu_arithmetic",
    "fp8_arithmetic",
    "enforce_eager",
    "block_size",
    "max_num_seqs",
    "max_num_batched_tokens",
)


def read_draft_config(options: EngineOptions) -> ModelConfig | None:
    if not options.speculative_model:
        return None
    try:
        config = read_config(locate(options.speculative_model, options.speculative_model_revision))
        check_quantization_flag(options.speculative_model_quantization, config.quantization)
        if build_model(config).state_bytes:
            raise SetupError("it has recurrent state. Choose one with attention alone, or n-gram lookup")
    except SetupError as error:
        raise SetupError(f"the draft model cannot be served: {error}") from None
    return config


def start_draft_worker(options: EngineOptions, config: ModelConfig, target: ModelFiles, device: Device) -> ModelWorker:
    assert options.speculative_model
    is_dummy = options.load_format == "dummy"
    folder = locate(options.speculative_model, options.speculative_model_revision, weights=not is_dummy)
    if not target.ids_only and (not is_dummy or has_tokenizer(folder)):
        _check_same_tokens(options.speculative_model, read_model_files(folder), target)
    context = min(options.max_model_len or _CACHE_TOKENS, build_model(config).default_positions, _CACHE_TOKENS)
    own_options = EngineOptions(
        quantization=options.speculative_model_quantization,
        max_model_len=context,
        num_gpu_blocks_override=_CACHE_TOKENS // options.block_size,
        **{name: getattr(options, name) for name in _SHARED_OPTIONS},
    )
    log.info("Loading the draft model %s", options.speculative_model)
    return start_worker(own_options, config, None if is_dummy else folder, device, TensorParallelGroup())


def _check_same_tokens(name: str, draft: ModelFiles, target: ModelFiles) -> None:
    ours, theirs = (_vocabulary(files) for files in (draft, target))
    if len(ours & theirs) < _MIN_SHARED_TOKENS * min(len(ours), len(theirs)):
        raise SetupError(f"the draft model {name} has another tokenizer than the model: choose one of its family")


def _vocabulary(files: ModelFiles) -> set[tuple[str, int]]:
    vocabulary = json.loads(files.tokenizer_json)["model"]["vocab"]  # a list of pieces and scores for a unigram model
    if isinstance(vocabulary, dict):
        return set(vocabulary.items())
    return {(piece, index) for index, (piece, _) in enumerate(vocabulary)}
