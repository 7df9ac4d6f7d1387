"""The reference's ops that follow a sequence through a latent cache or through recurrent state."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tokenwire_kernels.ops import LatentCache, RecentTokens, RecurrenceParams, TokenBatch


def select_tokens(selected: Tensor, queries: Tensor, weights: Tensor, cache: LatentCache, batch: TokenBatch) -> None:
    for token, keys in _contexts(cache, batch):
        scores = weights[token].float() @ (queries[token].float() @ keys.T).relu()
        best = scores.argsort(descending=True, stable=True)[: selected.shape[1]]
        selected[token, : len(best)] = best.sort().values


def latent_attention(
    out: Tensor,
    queries: Tensor,
    cache: LatentCache | None,
    batch: TokenBatch,
    scale: float,
    selected: Tensor | None,
    recent: RecentTokens | None,
) -> None:
    """Here `queries` has all of a key's dims."""
    entries = dict(_contexts(cache, batch)) if cache else {}
    own = batch if not recent or recent.table_rows is None else replace(batch, table_rows=recent.table_rows)
    tokens = dict(_contexts(recent.cache, own)) if recent else {}
    for token in entries or tokens:
        seen = [tokens[token][-recent.window :]] if recent else []
        if cache:
            seen += [
                entries[token] if selected is None else entries[token][selected[token, : len(entries[token])].long()]
            ]
        rows = torch.cat(seen)
        scores = queries[token].float() @ rows.T * scale
        if recent:
            scores = torch.cat([scores, recent.sinks[:, None]], 1)
        out[token] = scores.softmax(-1)[:, : len(rows)] @ rows[:, : out.shape[-1]]


def compress(out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, bias: Tensor) -> None:
    """A state is two online softmaxes, of this run and the next. Each is a largest score and two sums."""
    (rate, width), size = bias.shape, out.shape[1]
    empty = torch.tensor([-1e30, 0, 0], device=out.device)[:, None].expand(3, size)

    def with_token(run: Tensor, value: Tensor, score: Tensor) -> Tensor:
        highest = torch.maximum(run[0], score)
        kept, weight = (run[0] - highest).exp(), (score - highest).exp()
        return torch.stack([highest, run[1] * kept + weight, run[2] * kept + weight * value])

    for state, tokens in _sequences(states, batch):
        own, following = state[:3], state[3:]
        for token, target in tokens:
            position = int(batch.positions[token])
            if position % rate == 0:
                own, following = following if position else empty, empty
            values, scores = x[token, :width].float(), x[token, width:] + bias[position % rate]
            own = with_token(own, values[-size:], scores[-size:])
            if width > size:
                following = with_token(following, values[:size], scores[:size])
            out[token] = own[2] / own[1]
            if target >= 0:
                states[target] = torch.cat([own, following])


def causal_conv(out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, weight: Tensor, bias: Tensor | None) -> None:
    for history, tokens in _sequences(states, batch):
        for token, target in tokens:
            window = torch.cat([history, x[token, None].float()])
            out[token] = functional.silu((window * weight).sum(0) + (0 if bias is None else bias))
            history = window[1:]
            if target >= 0:
                states[target] = history


def recurrence(
    out: Tensor, qkv: Tensor, gates: Tensor, states: Tensor, batch: TokenBatch, params: RecurrenceParams
) -> None:
    heads, key_size = params.num_heads, params.num_key_heads * params.key_dim
    queries, keys, values = qkv.float().split_with_sizes([key_size, key_size, heads * params.value_dim], 1)
    values = values.view(len(qkv), heads, params.value_dim)
    queries, keys = (
        each.view(len(qkv), -1, params.key_dim).repeat_interleave(heads // params.num_key_heads, 1)
        for each in (queries, keys)
    )
    dt = functional.softplus(gates[:, :heads].float() + params.dt_bias).clamp(*params.dt_limit)
    decay = (-params.a_log.exp() * dt).exp()
    if params.skip is None:
        queries, keys = (each * torch.rsqrt(each.square().sum(-1, keepdim=True) + 1e-6) for each in (queries, keys))
        queries = queries * params.key_dim**-0.5
    for state, tokens in _sequences(states, batch):
        state = state.view(heads, params.key_dim, params.value_dim)
        for token, target in tokens:
            q, k, v = queries[token, :, :, None], keys[token, :, :, None], values[token]
            state = state * decay[token, :, None, None]
            if params.skip is None:
                update = (v - (k * state).sum(1)) * gates[token, heads:, None].float().sigmoid()
            else:
                update = v * dt[token, :, None]
            state = state + k * update[:, None]
            out[token] = ((q * state).sum(1) + (0 if params.skip is None else params.skip[:, None] * v)).flatten()
            if target >= 0:
                states[target] = state.flatten(1)


def _contexts(cache: LatentCache, batch: TokenBatch) -> Iterator[tuple[int, Tensor]]:
    """Each token, with the cached rows up to its own in fp32."""
    starts, size = batch.query_starts.tolist(), cache.block_size
    for sequence, (length, row) in enumerate(zip(batch.context_lens.tolist(), batch.table_rows, strict=True)):
        positions = torch.arange(length, device=cache.rows.device)[cache.rate - 1 :: cache.rate]
        slots = batch.block_table[row, positions // size].long().clamp(min=0) * size + positions % size
        rows = cache.rows[slots // cache.stride].float()
        for token in range(starts[sequence], starts[sequence + 1]):
            yield token, rows[: (length - starts[sequence + 1] + token + 1) // cache.rate]


def _sequences(states: Tensor, batch: TokenBatch) -> Iterator[tuple[Tensor, list[tuple[int, int]]]]:
    """Each sequence's first state, and its tokens with their target slots."""
    assert batch.state_sources is not None and batch.state_targets is not None
    starts, tokens = batch.query_starts.tolist(), list(enumerate(batch.state_targets.tolist()))
    for sequence, source in enumerate(batch.state_sources.tolist()):
        state = states[source].clone() if source >= 0 else torch.zeros_like(states[0])
        yield state, tokens[starts[sequence] : starts[sequence + 1]]
