"""The checks of benchmarks/gpu.py: each kernel against the reference, and the engine against transformers."""

import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_setup import config, make_engine, open_device
from tokenwire_backend.engine.loop import Engine
from tokenwire_backend.engine.request import EngineRequest, SamplingParams
from tokenwire_kernels.ops import AttentionParams, NormParams, RecurrenceParams, RoutingParams
from tokenwire_kernels.selfcheck import LatentShape, check_ops
from tokenwire_kernels.weight import Weight

_LLAMA: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "heads": [(32, 8, 128)],
}
_QWEN = {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151936, "heads": [(16, 8, 128)], "norms": True}
_ODD = {"hidden_size": 1600, "intermediate_size": 2000, "vocab_size": 50257, "experts": 24, "experts_per_token": 4}
KERNELS: dict[str, dict[str, Any]] = {
    "Llama-3-8B shapes": _LLAMA,
    "Llama-3-8B shapes, deterministic": _LLAMA | {"deterministic": True},
    "Qwen3-0.6B shapes": _QWEN,
    "Qwen3-0.6B shapes, deterministic, LoRA": _QWEN | {"deterministic": True, "lora_rank": 24},
    "fp16, experts, LoRA, head sizes 64 to 256, window and soft cap": _ODD
    | {"dtype": torch.float16, "lora_rank": 8, "heads": [(14, 2, 64), (8, 8, 80), (8, 4, 96), (8, 4, 256, 300, 20.0)]},
    "deterministic int8 and experts, head sizes 64 and 256, window and soft cap": _ODD
    | {"deterministic": True, "int8": True, "heads": [(14, 2, 64), (8, 4, 256, 300, 20.0)]},
    "deterministic quantized weights and an fp8 cache": _ODD
    | {"deterministic": True, "quantized": True, "cache_dtype": torch.float8_e4m3fn, "heads": [(32, 8, 128)]},
    "deterministic latent attention, indexers, recurrent layers, grouped routing and head size 512": _ODD
    | {
        "deterministic": True,
        "heads": [(8, 2, 512)],
        "recurrent": True,
        "routing": RoutingParams(groups=4, top_groups=2),
    }
    | {"latents": [LatentShape(32, 512, 576), LatentShape(32, 512, 512)], "indexers": [LatentShape(64, 128, 128)]}
    | {"pooling": [(4, 512, 1024)], "streams": 4},
}
_TINY = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 100, "heads": [(1, 1, 16, 30, 5.0)], "norms": True}
SMOKE_KERNELS: dict[str, dict[str, Any]] = {"tiny": _TINY}

FAMILIES = {
    "llama": config("llama", 2, 256, 512, (8, 2, 64), 1000),
    # With a tied head, random weights repeat the last token whatever the context.
    "gemma2": config("gemma2", 2, 256, 512, (4, 2, 128), 1000) | {"sliding_window": 50, "tie_word_embeddings": False},
    "mixtral": config("mixtral", 2, 256, 256, (8, 2, 64), 1000),
}


def quantized_layouts() -> list[Weight]:
    """Block FP8, GPTQ with activation order, Q5_K, and a stack of MXFP4 experts. Only their tables' values are used."""
    codes, small = torch.zeros(64, 256, dtype=torch.uint8), torch.randint(16, (64, 8), dtype=torch.uint8)
    scales, order = (torch.rand(64, 8) / 256).half(), torch.arange(256, dtype=torch.int32) % 8
    return [
        Weight(codes.view(torch.float8_e4m3fn), "fp8", scales[:, :2].float() / 16, group_size=128),
        Weight(codes, "uint4", scales, small, 32, group_index=order),
        Weight(codes, "uint5", small, None, 32, small, scales[:, :1] / 16, -scales[:, 1:2], super_group_size=256),
        Weight(codes.view(8, 8, 256), "fp4", scales.view(8, 8, 8).to(torch.float8_e8m0fnu), group_size=32),
    ]


def check_kernels(name: str, smoke: bool) -> None:
    from tokenwire_kernels.triton import TritonKernels

    settings: dict[str, Any] = {"dtype": torch.bfloat16, "block_size": 16} | (KERNELS | SMOKE_KERNELS)[name]
    device, norms = open_device(smoke).torch, settings.pop("norms", False)

    def heads(queries: int, keys: int, size: int, window: int = 0, cap: float = 0.0) -> AttentionParams:
        angles = 7 * torch.rand(64, size // 2, device=device)
        norm = NormParams(0.5 + torch.rand(size, device=device), 1e-6) if norms else None
        return AttentionParams(
            queries, keys, size, size**-0.5, window, cap, torch.cat([angles.cos(), angles.sin()], 1), norm, norm
        )

    kernels = TritonKernels(device, settings.pop("deterministic", False))
    settings["heads"] = [heads(*shape) for shape in settings["heads"]]
    if settings.pop("quantized", False):
        settings["matrices"] = [kernels.pack(weight) for weight in quantized_layouts()]
    if settings.pop("recurrent", False):
        a_log, dt_bias, skip = torch.randn(3, 32, device=device)
        settings["recurrences"] = [RecurrenceParams(32, 8, 128, 64, a_log, dt_bias, each) for each in (None, skip)]
    if failures := check_ops(kernels, **settings):
        raise SystemExit("\n".join(f"        {name}: {op}: {why}" for op, why in failures.items()))


def check_engine(family: str, smoke: bool) -> None:
    """Serves a small random model with graphs, without them, and deterministically."""
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    settings = config(family, 1, 32, 48, (2, 1, 16), 100) if smoke else dict(FAMILIES[family])
    # Weights large enough that a token depends on its whole context.
    settings["initializer_range"] = 1.5 * settings["hidden_size"] ** -0.5
    oracle = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(settings.pop("model_type"), **settings), attn_implementation="eager"
    ).eval()
    lengths, count = ([5, 19], 2) if smoke else ([1, 15, 16, 17, 70, 200, 333, 700, 1100], 24)
    requests = [
        EngineRequest(
            index,
            (torch.randint(3, settings["vocab_size"], (9,)).tolist() * length)[:length],  # repeats invite drafts
            SamplingParams(count, temperature=index % 2, top_k=50, top_p=0.9, seed=index, logprobs=1),
        )
        for index, length in enumerate(lengths)
    ]
    modes: dict[str, dict[str, Any]] = {
        "graphs": {},
        "no graphs": {"enforce_eager": True},
        "deterministic": {"deterministic": True, "num_speculative_tokens": 3},
    }
    limits = {"max_model_len": 32 if smoke else 2048, "max_num_seqs": 16, "max_num_batched_tokens": 256}
    failed = []
    with tempfile.TemporaryDirectory() as name:
        oracle.save_pretrained(name)
        for mode, options in modes.items():
            try:
                engine = make_engine(Path(name), smoke, num_gpu_blocks_override=512, **limits, **options)
                _check_mode(engine, requests, oracle, mode, smoke)
            except Exception:
                traceback.print_exc()
                failed.append(mode)
    if failed:
        raise SystemExit(f"        {family} failed with: {', '.join(failed)}")


def _check_mode(engine: Engine, requests: list[EngineRequest], oracle: Any, mode: str, smoke: bool) -> None:
    replies = _generate(engine, requests)
    errors = []
    for request, reply in zip(requests, replies, strict=True):
        tokens, logprobs = zip(*reply, strict=True)
        with torch.no_grad():
            rows = oracle(torch.tensor([[*request.prompt, *tokens]])).logits[0, len(request.prompt) - 1 : -1]
        errors.append((rows.log_softmax(-1)[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs().median())
    # A median, since in bf16 a close call between two experts may go the other way for a token.
    if not (error := float(torch.stack(errors).max())) < (1e-3 if smoke else 0.15):
        raise AssertionError(f"a reply's logprobs differ from transformers' by {error:.3g}")
    if not smoke and bool(engine.runner.replays) != (mode != "no graphs"):
        raise AssertionError(f"{engine.runner.replays} graphs were replayed")
    if mode == "deterministic" and [_generate(engine, [request])[0] for request in requests] != replies:
        raise AssertionError("a request gave other tokens or logprobs alone than in a batch")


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
