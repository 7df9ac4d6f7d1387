"""Compares each op with the reference, on the device that will serve and at the model's shapes.

The kernels must use the reference's layouts. Each op is then given the same inputs as the reference
and no other op's output, so a failure names the op at fault. Matrices keep the model's input size but
have fewer outputs, to stay quick and small. Where kernels claim to be batch-invariant, that is checked too.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from tokenwire_kernels.ops import AttentionParams, Kernels, PackedWeight, RecurrenceParams, RoutingParams
from tokenwire_kernels.selfcheck.checks import OpMismatch
from tokenwire_kernels.selfcheck.mixers import LatentShape, MixerChecks

__all__ = ["LatentShape", "check_ops"]

_PLAIN_ROUTING = RoutingParams(normalize=True)


def check_ops(
    kernels: Kernels,
    *,
    dtype: torch.dtype,
    heads: Sequence[AttentionParams],
    hidden_size: int,
    intermediate_size: int,
    vocab_size: int,
    block_size: int,
    experts: int = 0,
    experts_per_token: int = 0,
    routing: RoutingParams = _PLAIN_ROUTING,
    latents: Sequence[LatentShape] = (),
    indexers: Sequence[LatentShape] = (),
    recurrences: Sequence[RecurrenceParams] = (),
    pooling: Sequence[tuple[int, int, int]] = (),
    streams: int = 0,
    int8: bool = False,
    lora_rank: int = 0,
    matrices: Sequence[PackedWeight] = (),
    cache_dtype: torch.dtype | None = None,
) -> dict[str, str]:
    """Maps each failed op's name to the reason. An op that raises has failed, unless memory ran out.

    `matrices` are the model's: the ops that take weights are checked in each quantized layout among them.
    `pooling` has the rate, the size and the width of each `compress`.
    """
    checks = MixerChecks(kernels, dtype, cache_dtype or dtype, hidden_size, block_size, int8)
    kinds = {(h.num_heads, h.num_kv_heads, h.head_dim, h.window, h.soft_cap, h.rope is None): h for h in heads}
    plan: list[tuple[str, Callable[[], object]]] = [
        ("embed", checks.embed),
        ("gather", checks.gather),
        ("sum_in_order", checks.sum_in_order),
        ("norm", checks.norm),
        ("norm_groups", checks.norm_groups),
        ("multiply_add", checks.multiply_add),
        ("linear", lambda: checks.linear(intermediate_size, lora_rank)),
        *(("rope_and_cache", partial(checks.rope_and_cache, kind)) for kind in kinds.values()),
        *(("attention", partial(checks.attention, kind)) for kind in kinds.values()),
        ("adjust", lambda: checks.adjust(vocab_size)),
        ("mask", lambda: checks.mask(vocab_size)),
        ("log_softmax", lambda: checks.log_softmax(vocab_size)),
        ("sample", lambda: checks.sample(vocab_size)),
    ]
    for shape in set(latents):
        plan += [
            ("rotate", partial(checks.rotate, shape)),
            ("linear_by_head", partial(checks.linear_by_head, shape, lora_rank)),
            ("cache_latents", partial(checks.cache_latents, shape)),
            ("latent_attention", partial(checks.latent_attention, shape)),
        ]
    plan += [("select_tokens", partial(checks.select_tokens, shape)) for shape in set(indexers)]
    for rate, size, width in set(pooling):
        plan.append(("compress", partial(checks.compress, rate, size, width)))
        plan.append(("select_tokens", partial(checks.select_tokens, LatentShape(16, size, min(size, 128)), rate)))
    if streams:
        plan.append(("stream_weights", partial(checks.stream_weights, streams)))
    for params in {(each.qkv_size, each.skip is None): each for each in recurrences}.values():
        plan += [
            ("causal_conv", partial(checks.causal_conv, params)),
            ("recurrence", partial(checks.recurrence, params)),
        ]
    if experts:
        plan.append(("route", lambda: checks.route(experts, experts_per_token, routing)))
        plan.append(("experts", lambda: checks.experts(experts, experts_per_token, lora_rank)))
    quantized = [part.quantized for matrix in matrices for part in matrix.parts or [matrix] if part.quantized]
    for like in {(each.layout, each.group_index is None, len(each.shape)): each for each in quantized}.values():
        again = replace(checks, int8=False, like=like)
        if len(like.shape) == 3:
            plan.append(
                ("experts", partial(again.experts, like.shape[0], min(experts_per_token or 1, like.shape[0]), 0))
            )
        else:
            plan += [("embed", again.embed), ("linear", partial(again.gated_linear, intermediate_size, 0))]
    failures = {}
    for op, check in plan:
        try:
            check()
        except torch.OutOfMemoryError:
            raise
        except OpMismatch as mismatch:
            failures[op] = str(mismatch)
        except Exception as error:
            failures[op] = f"it raised {type(error).__name__}: {' '.join(str(error).split())[-500:]}"
    return failures
