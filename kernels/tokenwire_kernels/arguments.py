"""What the ops take besides plain tensors: weights, settings, caches and the batch. `ops` says what they compute."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from tokenwire_kernels.weight import Weight

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "sigmoid", "clamped_swiglu", "clamped_silu"]
"""The clamped ones are for a gated matrix, and first hold g and |u| to their limit. gpt-oss's is
g * sigmoid(SWIGLU_ALPHA * g) * (u + 1), and DeepSeek V4's is silu(g) * u."""
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
SILU_LIMIT = 10.0
MAX_STREAMS = 8
CONV_TAPS = 4
BIAS_MARGIN = 16
PADDING = -2  # in place of a padding token's adapter


@dataclass(frozen=True)
class LoraStack:
    """Every adapter's update to one matrix, padded with zeros to one rank: y += b[i] @ (a[i] @ x).

    A stack of experts has an update for each adapter and expert, at i = adapter * experts + expert.
    """

    a: Tensor  # [adapters, rank, in]
    b: Tensor  # [adapters, out, rank], with the adapter's scale folded in


@dataclass(frozen=True)
class PackedWeight:
    """A weight made by `Kernels.pack`. Only the kernel set that packed it knows its tensors' layout."""

    out_features: int  # before gating halves it
    in_features: int
    gated: bool
    weight: Tensor  # floats or codes; empty if there are `parts`
    scale: Tensor | None = None  # set by quantize="int8"
    bias: Tensor | None = None
    lora: LoraStack | None = None
    experts: int = 0  # above 0 for a stack of matrices
    quantized: Weight | None = None  # the format and tables of the codes in `weight`. Its own `codes` are only a shape
    parts: "tuple[PackedWeight, ...]" = ()  # of a FusedWeight


@dataclass(frozen=True)
class NormParams:
    """RMSNorm or, when `center` is set, LayerNorm."""

    weight: Tensor  # [size] fp32
    eps: float
    bias: Tensor | None = None  # [size] fp32
    center: bool = False


@dataclass(frozen=True)
class AttentionParams:
    """One layer's attention. A row of `qkv` is its query heads, then its key heads, then its value heads."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int = 0  # a token sees itself and the window - 1 before it; 0 is no limit
    soft_cap: float = 0.0  # scores become cap * tanh(score / cap); 0 is no cap
    rope: Tensor | None = None  # [positions, rotary] fp32, cosines then sines; NeoX-style, on the first `rotary` dims
    q_norm: NormParams | None = None  # over each head, before RoPE
    k_norm: NormParams | None = None
    k_scale: float = 1.0  # an fp8 cache holds key / k_scale, clamped to fp8's range; other caches ignore the scales
    v_scale: float = 1.0
    rope_interleaved: bool = False  # RoPE pairs neighbouring dims, as GPT-J does
    chunked: bool = False  # the window does not slide: a token sees back to the last multiple of it
    sinks: Tensor | None = None  # [num_heads] fp32: one more score in each softmax, whose value is zero
    # [num_heads, 2 * reach] fp32, added to a score from column reach + key's position - query's position. `reach` is
    # at least the longest context plus BIAS_MARGIN. It does not go with `soft_cap`.
    position_bias: Tensor | None = None


@dataclass(frozen=True)
class RoutingParams:
    """How a token's router logits become its experts and their weights.

    Experts are ranked by their logits or, with a `bias`, by their scores plus that bias. With `groups`, only the
    experts of the `top_groups` best groups may be chosen. A group counts as its best expert or, with a bias, as the sum
    of its best two. Ties go to the lower index.
    """

    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    normalize: bool = False  # the chosen scores are scaled to sum to 1
    scale: float = 1.0  # and then multiplied by this
    groups: int = 1
    top_groups: int = 1
    bias: Tensor | None = None  # [experts] fp32
    expert_scales: Tensor | None = None  # [experts] fp32: a further factor on each expert's weight


@dataclass(frozen=True)
class RecurrenceParams:
    """Mamba 2 if `skip` is set, and otherwise Gated DeltaNet. Each head keeps a matrix S of [key_dim, value_dim].

    A row of `qkv` is `num_key_heads` queries, as many keys, and `num_heads` values. For each token and head:

        dt = clamp(softplus(gate + dt_bias), *dt_limit)
        S *= exp(-exp(a_log) * dt)
        Mamba 2:    S += outer(k, dt * v)                        out = q @ S + skip * v
        DeltaNet:   S += outer(k, sigmoid(beta) * (v - k @ S))   out = q @ S / sqrt(key_dim)

    DeltaNet first scales q and k to length 1.
    """

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    a_log: Tensor  # [num_heads] fp32, as are the next two
    dt_bias: Tensor
    skip: Tensor | None = None
    dt_limit: tuple[float, float] = (0.0, math.inf)

    @property
    def qkv_size(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_heads * self.value_dim


@dataclass(frozen=True)
class KVCache:
    """One layer's paged cache, made by `Kernels.new_cache`."""

    keys: Tensor
    values: Tensor
    block_size: int


@dataclass(frozen=True)
class LatentCache:
    """A paged cache of one vector for each token, which all heads share. An fp8 one clamps, and has no scale."""

    rows: Tensor  # [slots / stride, width]
    block_size: int
    rate: int = 1  # above 1, it has an entry for each run of this many tokens, which the run's last token writes
    stride: int = 1  # slots that share a row: a power of two, and at most the rate and the block size


@dataclass(frozen=True)
class RecentTokens:
    """What `latent_attention` sees beside a compressed cache: a window of the tokens themselves, and sinks."""

    cache: LatentCache
    window: int
    sinks: Tensor  # [heads] fp32, as in `AttentionParams`
    table_rows: Tensor | None = None  # [S] where it has block table rows of its own; only the window's entries are read


@dataclass(frozen=True)
class TokenBatch:
    """One step's tokens, sequence after sequence. Every tensor is int32.

    A batch may be padded to a fixed size. A padding token has id 0, position 0, slot -1 and adapter
    PADDING, and lies past `query_starts[-1]`; a padding sequence has no tokens and context length 0.
    Results in padding rows are unspecified and affect no other row.

    Each pass through a model takes a new batch, even over the same tensors, since ops keep results in `derived`.
    """

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [T] block * block_size + offset: where the token's key and value go
    adapters: Tensor  # [T] index into each LoraStack, or -1
    query_starts: Tensor  # [S + 1] sequence s has the tokens query_starts[s] to query_starts[s + 1]
    context_lens: Tensor  # [S] its cached tokens, this step's included
    table_rows: Tensor  # [S] its row of `block_table`
    block_table: Tensor  # [rows, blocks]; entries past a sequence's context, or behind its window, are stale
    output_rows: Tensor  # [R] the tokens whose hidden states are wanted
    max_query_len: int  # at least the most tokens that a sequence has in this step
    # Recurrent state lives in slots. A slot that one sequence writes is read by no other in the same step.
    state_sources: Tensor | None = None  # [S] the slot that a sequence starts from, or -1 to start from zeros
    state_targets: Tensor | None = None  # [T] the slot for the state after this token, or -1 to keep none
    other_groups: tuple[tuple[Tensor, Tensor], ...] = ()  # `slots` and `table_rows` for further groups of layers
    # [T] where attention looks ahead: a token sees the positions before this one, and no further than its window.
    # They never fall within a sequence, and lie from the token's own position + 1 to its context length.
    visible_ends: Tensor | None = None
    token_types: Tensor | None = None  # [T] for an encoder: 1 in the second text of a pair
    derived: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False)  # by one layer, for the rest

    def for_group(self, group: int) -> "TokenBatch":
        if not group:
            return self
        if group not in self.derived:
            slots, table_rows = self.other_groups[group - 1]
            self.derived[group] = replace(self, slots=slots, table_rows=table_rows)
        batch: TokenBatch = self.derived[group]
        return batch


@dataclass(frozen=True)
class SamplingTensors:
    """How to choose a token from each row of logits."""

    temperature: Tensor  # [R] fp32; 0 is greedy, and otherwise at least 1e-5
    top_k: Tensor  # [R] int32; 0 keeps all
    top_p: Tensor  # [R] fp32; 1 keeps all
    min_p: Tensor  # [R] fp32; 0 keeps all
    keys: Tensor  # [R] int64, a well-mixed hash of the seed and the position


def as_groups(x: Tensor) -> Tensor:
    """A view of [T, G, D], for an op that also takes [T, D]."""
    return x if x.ndim == 3 else x.unsqueeze(1)
