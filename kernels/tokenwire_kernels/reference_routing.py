"""The reference's ops that turn a row of logits into weights: for experts, and for residual streams."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenwire_kernels.ops import RoutingParams


def route(chosen: Tensor, weights: Tensor, logits: Tensor, params: RoutingParams, preset: Tensor | None) -> None:
    if params.scoring == "softmax":
        scores = logits.softmax(-1)
    else:
        scores = logits.sigmoid() if params.scoring == "sigmoid" else functional.softplus(logits).sqrt()
    ranked_by = logits if params.bias is None else scores + params.bias
    if params.groups > 1:
        by_group = ranked_by.view(len(logits), params.groups, -1)
        merit = by_group.topk(1 if params.bias is None else 2).values.sum(-1)
        losers = merit.argsort(dim=-1, descending=True, stable=True)[:, params.top_groups :, None]
        ranked_by = by_group.scatter(1, losers.expand(-1, -1, by_group.shape[2]), -torch.inf).flatten(1)
    best = ranked_by.argsort(dim=-1, descending=True, stable=True)[:, : chosen.shape[1]]
    best = best if preset is None else preset.long()
    shares = scores.gather(1, best)
    if params.normalize:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    chosen.copy_(best)
    weights.copy_(shares * params.scale * (1 if params.expert_scales is None else params.expert_scales[best]))


def stream_weights(x: Tensor, streams: int, scales: Tensor, bias: Tensor, rounds: int, eps: float) -> None:
    sizes = [streams, streams, streams * streams][: len(scales)]
    read, *others = parts = x.split_with_sizes(sizes, 1)
    for part, scale, offset in zip(parts, scales, bias.split_with_sizes(sizes), strict=True):
        part.mul_(scale).add_(offset)
    read.sigmoid_().add_(eps)
    if others:
        others[0].sigmoid_().mul_(2)
        mix = others[1].view(-1, streams, streams).softmax(-1) + eps
        for dim in [1, *[2, 1] * (rounds - 1)]:
            mix = mix / (mix.sum(dim, keepdim=True) + eps)
        others[1].copy_(mix.flatten(1))
