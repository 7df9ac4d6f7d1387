"""The engine against transformers, for benchmarks/gpu.py: a small random model for each kind of layer.

In float32 every token must agree closely, which finds any fault of logic or any race. In bfloat16 rounding moves
every token a little, and a near tie between two experts or two positions moves a few of them a lot.
"""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu_setup import make_engine
from tests.support import tiny
from tokenwire_backend.build import build_engine
from tokenwire_backend.engine.loop import Engine
from tokenwire_backend.engine.request import EngineRequest, SamplingParams
from tokenwire_backend.options import EngineOptions

_tiny: Any = tiny  # the tests have no annotations


class Bounds(NamedTuple):
    """On the error of a token's logprob."""

    median: float  # of the worst reply
    nine_in_ten: float
    worst: float


EXACT = Bounds(1e-3, 1e-3, 5e-3)
# Over twice what the reference kernels give with bfloat16 activations on a CPU.
ROUNDED = Bounds(0.1, 0.15, 0.5)
FEW_TIES = Bounds(0.15, 0.2, 8.0)
MANY_TIES = Bounds(0.4, 0.8, 8.0)
FAMILIES = {
    "llama": ROUNDED,
    "gemma2": ROUNDED,  # windows and soft caps
    "gpt2": ROUNDED,  # LayerNorm, biases and learned positions
    "mixtral": FEW_TIES,  # experts
    "gpt_oss": MANY_TIES,  # sinks, and experts with biases
    "deepseek_v32": MANY_TIES,  # latent attention, the sparse indexer and grouped routing
    "deepseek_v4": FEW_TIES,  # compressed attention and residual streams
    "qwen3_5": ROUNDED,  # Gated DeltaNet
    "nemotron_h": FEW_TIES,  # Mamba 2
}
_MODES: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32", "num_speculative_tokens": 3},
    "bfloat16": {},
    "deterministic": {"deterministic": True, "num_speculative_tokens": 3},
    "no graphs": {"enforce_eager": True},
}
_LIMITS: dict[str, Any] = {"max_num_seqs": 8, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 512}


def check_family(family: str, smoke: bool) -> dict[str, Any]:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        oracle = _save_model(family, folder, smoke)
        for mode in ["float32", "deterministic"] if smoke else list(_MODES)[: None if family == "llama" else 3]:
            engine = make_engine(Path(folder), smoke, **_LIMITS, **_MODES[mode])
            figures[mode] = _check_mode(engine, oracle, FAMILIES[family], mode, smoke)
    return figures


def check_ranks(ranks: int, mode: str, smoke: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        oracle = _save_model("llama", folder, smoke)
        flags: dict[str, Any] = {"dtype": "bfloat16", "device": "cpu" if smoke else "cuda"} | _LIMITS | _MODES[mode]
        engine = build_engine(EngineOptions(model=folder, kernels="triton", tensor_parallel_size=ranks, **flags))
        try:
            return _check_mode(engine, oracle, ROUNDED, mode, smoke)
        finally:
            engine.runner.group.close()


def judge_errors(errors: list[Tensor], bounds: Bounds) -> dict[str, float]:
    """`errors` has a tensor for each reply. Returns the figures, or raises if one is out of bounds."""
    every = torch.cat(errors)
    medians = torch.stack([reply.median() for reply in errors])
    found = Bounds(float(medians.max()), float(every.quantile(0.9)), float(every.max()))
    for name, value, bound in zip(Bounds._fields, found, bounds, strict=True):
        if not value <= bound:
            raise AssertionError(f"logprobs differ from transformers' by {found}, and {name} may be at most {bound}")
    return found._asdict()


def _save_model(family: str, folder: str, smoke: bool) -> Any:
    from transformers import logging

    logging.disable_progress_bar()
    settings = {"n_positions" if family == "gpt2" else "max_position_embeddings": 2048}
    model = _tiny.tiny_model(family, **settings, **{"num_hidden_layers": 1} if smoke else {})
    model.save_pretrained(folder)
    _tiny.tiny_tokenizer(folder)
    return model


def _check_mode(engine: Engine, oracle: Any, bounds: Bounds, mode: str, smoke: bool) -> dict[str, float]:
    generator = torch.Generator().manual_seed(0)
    lengths, count = ([5, 19], 2) if smoke else ([1, 15, 16, 17, 70, 200, 333, 700, 1100], 24)
    requests = [
        EngineRequest(
            index,
            (torch.randint(3, 256, (9,), generator=generator).tolist() * length)[:length],  # repeats invite drafts
            SamplingParams(count, temperature=index % 2, top_k=50, top_p=0.9, seed=index, logprobs=1, ignore_eos=True),
        )
        for index, length in enumerate(lengths)
    ]
    replies, errors = _generate(engine, requests), []
    for request, reply in zip(requests, replies, strict=True):
        tokens, logprobs = zip(*reply, strict=True)
        with torch.no_grad():
            rows = oracle(torch.tensor([[*request.prompt, *tokens]])).logits[0, len(request.prompt) - 1 : -1]
        errors.append((rows.log_softmax(-1)[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs())
    try:
        figures = judge_errors(errors, EXACT if smoke or mode == "float32" else bounds)
    except AssertionError as error:
        raise AssertionError(f"with {mode}, {error}") from None
    if engine.runner.device.asynchronous and bool(engine.runner.replays) != (mode != "no graphs"):
        raise AssertionError(f"with {mode}, {engine.runner.replays} graphs were replayed")
    if mode == "deterministic" and [_generate(engine, [request])[0] for request in requests] != replies:
        raise AssertionError("a deterministic request gave other tokens or logprobs alone than in a batch")
    return figures | {"accepted_drafts": engine.stats.accepted_tokens}


def _generate(engine: Engine, requests: list[EngineRequest]) -> list[list[tuple[int, float]]]:
    replies: dict[int, list[tuple[int, float]]] = {request.id: [] for request in requests}
    for request in requests:
        engine.add(engine.input_processor.prepare(request))
    while engine.busy:
        for output in engine.step():
            if output.error:
                raise output.error
            replies[output.id] += zip(output.token_ids, (each.logprob for each in output.logprobs or []), strict=True)
    return list(replies.values())
