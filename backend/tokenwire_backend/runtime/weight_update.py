"""Replaces a running model's weights. Each step is a call for `ModelRunner.on_every_rank`.

Each rank first stages its share of the new checkpoint in host memory, on another thread, while the old weights go on
serving. Whatever can be wrong with a checkpoint shows there. Only when every rank has its share are the old weights
overwritten, so the device never holds two copies.
"""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from tokenwire._common.checkpoint import locate
from tokenwire.errors import SetupError
from tokenwire_backend.layers import Layer, PagedAttention
from tokenwire_backend.models import CausalLM, ModelConfig, build_model, build_share, read_config
from tokenwire_backend.models.fallback import TransformersModel
from tokenwire_backend.models.loader import open_checkpoint
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.runtime.runner import ModelRunner
from tokenwire_backend.runtime.sizing import require_host_memory
from tokenwire_backend.weights.loader import WeightSource, naming_errors, read_matrix
from tokenwire_backend.weights.safetensors_files import first_few
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec
from tokenwire_backend.weights.staging import release_freed_memory
from tokenwire_backend.weights.store import HostMatrix
from tokenwire_kernels.packing import parts_to_pack
from tokenwire_kernels.weight import FusedWeight, Weight

log = logging.getLogger(__name__)

_RESTART = "Start a new server for it"


@dataclass(frozen=True)
class StagedWeights:
    folder: Path
    matrices: dict[MatrixSpec, HostMatrix]
    vectors: dict[VectorSpec, Tensor]


def start_staging(runner: ModelRunner, path: str, options: EngineOptions) -> Future[StagedWeights]:
    thread = ThreadPoolExecutor(1, "stage-weights")
    runner.staged_weights = thread.submit(_stage, runner, path, options)
    thread.shutdown(wait=False)
    return runner.staged_weights


def finish_staging(runner: ModelRunner) -> bool:
    """Whether every rank has staged its share."""
    assert runner.staged_weights
    if (error := runner.staged_weights.exception()) and runner.group.rank:
        log.warning("Rank %d could not read the new weights: %s", runner.group.rank, error)
    return bool(runner.group.all_reduce_min(int(error is None)))


def apply_staged(runner: ModelRunner) -> None:
    assert runner.staged_weights
    staged, store = runner.staged_weights.result(), runner.model.store
    for matrix_spec, matrix in staged.matrices.items():
        store.write_matrix(matrix_spec, matrix)
    for vector_spec, vector in staged.vectors.items():
        store.write_vector(vector_spec, vector)


def drop_staged(runner: ModelRunner) -> None:
    future, runner.staged_weights = runner.staged_weights, None
    if future and future.done() and not future.exception():
        future.result().matrices.clear()
    release_freed_memory()


def _stage(runner: ModelRunner, path: str, options: EngineOptions) -> StagedWeights:
    live, group = runner.model, runner.group
    if isinstance(live, TransformersModel):
        raise SetupError(f"the weights of a model on the transformers fallback cannot be replaced. {_RESTART}")
    folder = locate(path, weights=True)
    config = read_config(folder, options.hf_overrides)
    _check_same_architecture(live.config, config)
    model = build_share(config, options, group.stage, group.rank_in_stage)
    source = open_checkpoint(model, folder, live.store.dtype)
    if model.weight_map.specs != live.weight_map.specs:
        raise SetupError(f"only one of {path} and the served model has its head tied to its embedding. {_RESTART}")
    if options.kv_cache_dtype != "auto":
        _check_same_cache_scales(live, source)
    require_host_memory(group.size * model.weight_bytes(live.store.dtype), "a copy of the new weights")

    staged = StagedWeights(folder, {}, {})
    for spec in model.own_weights.specs:
        if isinstance(spec, MatrixSpec):
            with naming_errors(spec):
                staged.matrices[spec] = _checked_copy(read_matrix(source, spec), spec, live.store.layouts[spec])
        elif (vector := source.vector(spec)).isfinite().all():
            staged.vectors[spec] = vector
        else:
            raise SetupError(f"{spec.name} holds NaN or infinity")
    return staged


def _checked_copy(matrix: HostMatrix, spec: MatrixSpec, layout: object) -> HostMatrix:
    if matrix.layout != layout:
        raise ValueError(f"they are not quantized as the served model's are. {_RESTART}")
    if any(part.group_index is not None for part in matrix.parts):
        raise ValueError(f"weights in activation order cannot be replaced. {_RESTART}")
    parts = [_cloned(part) for part in parts_to_pack(matrix.weight, spec.gated, None)]
    floats = [part.codes for part in parts if part.format == "float"]
    floats += [table.float() for part in parts for table in part.tables.values()]
    if not all(each.isfinite().all() for each in (*floats, matrix.bias) if each is not None):
        raise ValueError("they hold NaN or infinity")
    return HostMatrix(FusedWeight(tuple(parts)) if len(parts) > 1 else parts[0], matrix.bias)


def _cloned(weight: Weight) -> Weight:
    tensors: dict[str, Any] = {name: each.clone() for name, each in {"codes": weight.codes, **weight.tables}.items()}
    return replace(weight, **tensors)


def _check_same_architecture(served: ModelConfig, new: ModelConfig) -> None:
    """Compares the layers that the configs build, since each version of transformers spells a config differently."""
    if _layer_settings(served) != _layer_settings(new):
        shared = served.values.keys() & new.values.keys() - {*new.unread(), "dtype", "torch_dtype"}
        keys = sorted(key for key in shared if served.values[key] != new.values[key])
        differences = f" ({first_few(keys)})" if keys else ""
        raise SetupError(f"{new.source} differs from the served model's config{differences}. {_RESTART}")


def _layer_settings(config: ModelConfig) -> list[object]:
    def settings(layer: Layer) -> dict[str, object]:
        values = {name: value.args if isinstance(value, partial) else value for name, value in vars(layer).items()}
        own = (name for name, value in values.items() if not isinstance(value, Layer | list | ModelConfig))
        return {name: values[name] for name in own if name != "tied"}  # the tensors settle that

    return [(type(layer), settings(layer)) for layer in build_model(config).walk()]


def _check_same_cache_scales(live: CausalLM, source: WeightSource) -> None:
    for layer in live.find(PagedAttention):
        if source.cache_scales(layer.name) != (layer.params.k_scale, layer.params.v_scale):
            raise SetupError(f"{layer.name} has other scales for the fp8 cache than the served model. {_RESTART}")
