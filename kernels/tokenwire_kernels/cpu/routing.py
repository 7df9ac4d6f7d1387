"""Writes the ops that turn a row of logits into weights to a program."""

from torch import Tensor, float32, int32

from tokenwire_kernels.cpu.program import OpKind, Program, require
from tokenwire_kernels.ops import MAX_STREAMS, RoutingParams

_SCORINGS = {"softmax": 0, "sigmoid": 1, "sqrt_softplus": 2}


def route(
    p: Program, chosen: Tensor, weights: Tensor, logits: Tensor, params: RoutingParams, preset: Tensor | None
) -> None:
    (count, experts), top_k, groups = logits.shape, chosen.shape[1], params.groups
    require(0 < top_k <= experts, "top_k must be from 1 to the number of experts")
    fits = 0 < params.top_groups <= groups and experts % groups == 0 and (groups == 1 or experts > groups)
    require(fits, "the groups must be equal, of two experts or more, and at least top_groups")
    p.add(
        OpKind.ROUTE,
        p.rows("logits", logits),
        "10qd",
        p.address("chosen", chosen, int32, count, top_k),
        p.address("weights", weights, float32, count, top_k),
        p.address("bias", params.bias, float32, experts),
        p.address("expert_scales", params.expert_scales, float32, experts),
        p.address("preset", preset, float32, count, top_k),
        *(top_k, _SCORINGS[params.scoring], params.normalize, groups, params.top_groups, params.scale),
    )


def stream_weights(p: Program, x: Tensor, streams: int, scales: Tensor, bias: Tensor, rounds: int, eps: float) -> None:
    require(0 < streams <= MAX_STREAMS, f"there may be from 1 to {MAX_STREAMS} streams")
    num_parts, size = (1, streams) if x.shape[1] == streams else (3, streams * (2 + streams))
    addresses = p.address("scales", scales, float32, num_parts), p.address("bias", bias, float32, size)
    p.add(OpKind.STREAM_WEIGHTS, p.rows("x", x, size), "4qd", *addresses, streams, rounds, eps)
