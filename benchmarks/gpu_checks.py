"""The kernels against the reference, for benchmarks/gpu.py: the start-up check, at many shapes and in every format."""

from typing import Any

import torch

from benchmarks.gpu_setup import SHAPES, make_engine, open_device
from tests.support import weight_cases
from tokenwire_kernels.ops import AttentionParams, NormParams, RecurrenceParams, RoutingParams
from tokenwire_kernels.selfcheck import LatentShape, check_ops

_weight_cases: Any = weight_cases  # the tests have no annotations
_LAYOUTS = list(weight_cases.LAYOUTS)
_QWEN = {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151936, "heads": [(16, 8, 128)], "norms": True}
_ODD = {"hidden_size": 1600, "intermediate_size": 2000, "vocab_size": 50257, "experts": 24, "experts_per_token": 4}
KERNELS: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B shapes, deterministic, LoRA": _QWEN | {"deterministic": True, "lora_rank": 24},
    "fp16, experts, LoRA, head sizes 64 to 256, window and soft cap": _ODD
    | {"dtype": torch.float16, "lora_rank": 8, "heads": [(14, 2, 64), (8, 8, 80), (8, 4, 96), (8, 4, 256, 300, 20.0)]},
    "deterministic int8 and experts, head sizes 64 and 256, window and soft cap": _ODD
    | {"deterministic": True, "int8": True, "heads": [(14, 2, 64), (8, 4, 256, 300, 20.0)]},
    "deterministic FP8 arithmetic, if the card has it, and an fp8 cache": _ODD
    | {"deterministic": True, "fp8": True, "layouts": _LAYOUTS[:2], "stacks": _LAYOUTS[:2]}
    | {"cache_dtype": torch.float8_e4m3fn, "heads": [(32, 8, 128)]},
    "deterministic MXFP4, NVFP4 and AWQ experts": _ODD
    | {"deterministic": True, "stacks": ["mxfp4", "nvfp4", "awq"], "heads": []},
    **{
        f"deterministic {', '.join(_LAYOUTS[start::3])}": _ODD
        | {"deterministic": True, "layouts": _LAYOUTS[start::3], "heads": [], "experts": 0}
        for start in range(3)
    },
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
SMOKE_KERNELS: dict[str, dict[str, Any]] = {"tiny": _TINY | {"fp8": True, "layouts": ["fp8-channel"]}}


def check_start_up(shape: str, mode: str, smoke: bool) -> None:
    """Starts one layer of a shape that is timed later: the self-check, the warm-up, and the graphs and their check."""
    settings = SHAPES[shape].settings | {"num_hidden_layers": 1}
    make_engine(settings, smoke, deterministic=mode == "deterministic", max_model_len=4096, num_gpu_blocks_override=256)


def check_kernels(name: str, smoke: bool) -> None:
    from tokenwire_kernels.triton import TritonKernels

    settings: dict[str, Any] = {"dtype": torch.bfloat16, "block_size": 16} | (KERNELS | SMOKE_KERNELS)[name]
    card = open_device(smoke)
    device, norms = card.torch, settings.pop("norms", False)

    def heads(queries: int, keys: int, size: int, window: int = 0, cap: float = 0.0) -> AttentionParams:
        angles = 7 * torch.rand(64, size // 2, device=device)
        norm = NormParams(0.5 + torch.rand(size, device=device), 1e-6) if norms else None
        return AttentionParams(
            queries, keys, size, size**-0.5, window, cap, torch.cat([angles.cos(), angles.sin()], 1), norm, norm
        )

    fp8_arithmetic = settings.pop("fp8", False) and (smoke or card.multiplies_fp8)
    kernels = TritonKernels(device, settings.pop("deterministic", False), fp8_arithmetic)
    settings["heads"] = [heads(*shape) for shape in settings["heads"]]
    weights: list[tuple[Any, ...]] = [(layout, 64, settings["hidden_size"]) for layout in settings.pop("layouts", ())]
    weights += [(layout, 8, 64, settings["hidden_size"]) for layout in settings.pop("stacks", ())]
    settings["matrices"] = [kernels.pack(_weight_cases.random_weight(*each)) for each in weights]
    if settings.pop("recurrent", False):
        a_log, dt_bias, skip = torch.randn(3, 32, device=device)
        settings["recurrences"] = [RecurrenceParams(32, 8, 128, 64, a_log, dt_bias, each) for each in (None, skip)]
    if failures := check_ops(kernels, **settings):
        raise AssertionError("; ".join(f"{op}: {why}" for op, why in failures.items()))
