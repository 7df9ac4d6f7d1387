"""The op interface: everything that a model and a sampler compute.

`reference` defines what each op means; `cpu` and `triton` implement it, and one conformance suite
runs on all three. Shapes: T tokens, S sequences, R rows, V vocabulary, D head size.

Invariants:
- Model ops write into the caller's tensors, and everything that changes between steps is passed in a
  tensor. So a step's ops can be recorded once and replayed.
- Tensors are contiguous, except that logits may be a slice of the columns of a wider tensor, and that
  an argument called a view may have any strides but in its last dimension.
- Activations have the type `activation_dtype` gives. Logits and small parameters are fp32.
- The cache may hold anything, NaN included, wherever no live token was written.
- Where `batch_invariant` is set, a row's result is the same bit for bit whatever the other rows,
  the chunking of its prompt, the placement of its blocks and the number of threads.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from tokenwire_kernels.weight import FusedWeight, Quantization, Weight

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "sigmoid", "clamped_swiglu", "clamped_silu"]
"""The clamped ones are for a gated matrix, and first hold g and |u| to their limit. gpt-oss's is
g * sigmoid(SWIGLU_ALPHA * g) * (u + 1), and DeepSeek V4's is silu(g) * u."""
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
SILU_LIMIT = 10.0
MAX_STREAMS = 8
CONV_TAPS = 4
BIAS_MARGIN = 16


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


@dataclass(frozen=True)
class TokenBatch:
    """One step's tokens, sequence after sequence. Every tensor is int32.

    A batch may be padded to a fixed size. A padding token has id 0, position 0, slot -1 and adapter
    -1, and lies past `query_starts[-1]`; a padding sequence has no tokens and context length 0.
    Results in padding rows are unspecified and affect no other row.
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

    def for_group(self, group: int) -> "TokenBatch":
        if not group:
            return self
        slots, table_rows = self.other_groups[group - 1]
        return replace(self, slots=slots, table_rows=table_rows)


@dataclass(frozen=True)
class SamplingTensors:
    """How to choose a token from each row of logits."""

    temperature: Tensor  # [R] fp32; 0 is greedy, and otherwise at least 1e-5
    top_k: Tensor  # [R] int32; 0 keeps all
    top_p: Tensor  # [R] fp32; 1 keeps all
    min_p: Tensor  # [R] fp32; 0 keeps all
    keys: Tensor  # [R] int64, a well-mixed hash of the seed and the position


class Kernels(ABC):
    name: str
    batch_invariant: bool
    device: torch.device

    @abstractmethod
    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of the activations for weights of this type."""

    @abstractmethod
    def pack(
        self,
        weight: Weight | FusedWeight,
        *,
        bias: Tensor | None = None,
        gated: bool = False,
        lora: LoraStack | None = None,
        quantize: Quantization | None = None,
        dtype: torch.dtype | None = None,
    ) -> PackedWeight:
        """Lays out a host weight [out, in], or a stack of experts [experts, out, in], on the device.

        A stack's bias is [experts, out].
        The first half of a gated weight's rows is the gate. `quantize` converts a float weight as it
        is packed. `dtype` is the model's float type, which LoRA weights are stored in; a float weight's
        own type is the default. Nothing refers to the arguments afterwards.
        """

    @abstractmethod
    def write_lora(self, matrix: PackedWeight, first: int, updates: LoraStack) -> None:
        """Overwrites the matrix's LoRA updates from index `first` on, with host tensors of the stack's rank."""

    @abstractmethod
    def with_bias(self, matrix: PackedWeight, bias: Tensor) -> PackedWeight:
        """A matrix that shares every tensor but its bias with `matrix`."""

    @abstractmethod
    def new_cache(self, num_blocks: int, block_size: int, params: AttentionParams, dtype: torch.dtype) -> KVCache:
        """Allocates a layer's cache without touching its memory.

        `block_size` is a power of two. `dtype` is the model's, or torch.float8_e4m3fn.
        """

    def untouched(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for a latent cache or for recurrent state. On a CPU, it is taken only as it is written."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    @abstractmethod
    def embed(self, out: Tensor, table: PackedWeight, ids: Tensor, scale: float = 1.0) -> None:
        """out[t] = table[ids[t]] * scale. The table may serve `linear` too, as a tied output head."""

    @abstractmethod
    def gather(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        """out[r] = x[rows[r]]. `out` and `x` do not overlap."""

    @abstractmethod
    def norm(self, out: Tensor, x: Tensor, norm: NormParams, residual: Tensor | None = None) -> None:
        """out = norm(x) or, with a residual, residual += x and out = norm(residual). `out` may be `x`."""

    @abstractmethod
    def norm_groups(self, out: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> None:
        """RMSNorm of each group of the views [T, G, D]. `weight` is fp32, [D] or [G, D]. `out` may be `x`."""

    @abstractmethod
    def multiply_add(
        self,
        out: Tensor,
        x: Tensor,
        gate: Tensor | None = None,
        activation: Activation | None = None,
        addend: Tensor | None = None,
    ) -> None:
        """out = x * activation(gate) + addend, on views of [T, D] or [T, G, D]. With neither, it is a copy.

        `gate` is broadcast as torch would, and may be fp32. `out` may be any of the others.
        """

    @abstractmethod
    def rotate(self, x: Tensor, rope: Tensor, positions: Tensor, interleaved: bool) -> None:
        """RoPE on the view [T, G, D], in place, with a table as in `AttentionParams`."""

    @abstractmethod
    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: PackedWeight,
        *,
        activation: Activation | None = None,
        adapters: Tensor | None = None,
        soft_cap: float = 0.0,
    ) -> None:
        """y = x @ weight.T + bias + the LoRA update of each row's adapter.

        Then out = activation(gate) * up for a gated matrix, and otherwise activation(y), or
        cap * tanh(y / cap), or y. `out` has the activations' type or fp32.
        """

    @abstractmethod
    def linear_by_head(self, out: Tensor, x: Tensor, stack: PackedWeight, adapters: Tensor | None = None) -> None:
        """out[t, h] = stack[h] @ x[t, h], plus the LoRA update of the row's adapter."""

    @abstractmethod
    def route(
        self, chosen: Tensor, weights: Tensor, logits: Tensor, params: RoutingParams, preset: Tensor | None = None
    ) -> None:
        """From `logits` [T, experts] fp32 to each row's experts, best first, and their weights.

        `chosen` is [T, top_k] int32, and `weights` the same in fp32. A row gets valid experts even if it has NaN.
        With `preset`, [T, top_k] in fp32, those are the experts, and the logits only weigh them.
        """

    @abstractmethod
    def experts(
        self,
        out: Tensor,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor | None,
        up: PackedWeight,
        down: PackedWeight,
        *,
        activation: Activation,
        adapters: Tensor | None = None,
    ) -> None:
        """A mixture of experts: the sum of each row's `chosen` MLPs, times their `weights` if there are any.

        `up` may be gated. Either stack may have a bias, and LoRA updates that each row's adapter chooses.
        """

    @abstractmethod
    def rope_and_cache(self, qkv: Tensor, cache: KVCache, batch: TokenBatch, params: AttentionParams) -> None:
        """Applies head norms and RoPE, and caches keys and values. Afterwards only the queries in `qkv` are valid."""

    @abstractmethod
    def attention(self, out: Tensor, qkv: Tensor, cache: KVCache, batch: TokenBatch, params: AttentionParams) -> None:
        """Attention of the queries in `qkv` over the cache: causal, unless the batch has `visible_ends`.

        `out` is [T, num_heads * D].

        A sequence may read blocks that another one wrote in this same step.
        """

    @abstractmethod
    def cache_latents(self, x: Tensor, cache: LatentCache, batch: TokenBatch) -> None:
        """Writes each row of the view `x` [T, width] to its token's slot."""

    @abstractmethod
    def select_tokens(
        self, selected: Tensor, queries: Tensor, weights: Tensor, cache: LatentCache, batch: TokenBatch
    ) -> None:
        """The sparse indexer: for each token, the K best positions up to its own, in ascending order.

        A position scores the sum over heads of weight * relu(query . key), and ties go to the earlier one. `queries`
        is [T, heads, width], and `weights` a view of [T, heads]. `selected` is [T, K] int32. A token that sees fewer
        than K positions gets them all, and the rest of its row is unspecified. In a compressed cache, a position is
        the index of an entry, and a token sees the entries whose runs have ended.
        """

    @abstractmethod
    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        rope_queries: Tensor | None,
        cache: LatentCache | None,
        batch: TokenBatch,
        scale: float,
        selected: Tensor | None = None,
        recent: RecentTokens | None = None,
    ) -> None:
        """Causal attention in which a cached row is every head's key, and its first L dims are the value.

        `out` and `queries` are [T, heads, L]. The view `rope_queries` has the queries' other dims. With `selected`,
        from `select_tokens`, a token sees only those entries. `recent` adds to what it sees, in the same softmax.
        """

    @abstractmethod
    def causal_conv(
        self, out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, weight: Tensor, bias: Tensor | None
    ) -> None:
        """out = silu(bias + the sum of weight * x over a token and those before it), channel by channel.

        `x` is a view of [T, C], `weight` is [CONV_TAPS, C] fp32 with the oldest token first, and `states` is
        [slots, CONV_TAPS - 1, C] fp32.
        """

    @abstractmethod
    def recurrence(
        self, out: Tensor, qkv: Tensor, gates: Tensor, states: Tensor, batch: TokenBatch, params: RecurrenceParams
    ) -> None:
        """Goes through each sequence token by token, so that no result depends on where a step ends.

        The view `gates` has a column for each head, and for DeltaNet then each head's beta. `out` is
        [T, num_heads * value_dim]. `states` is [slots, num_heads, key_dim * value_dim] fp32, in the kernels' own order.
        """

    @abstractmethod
    def compress(self, out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, bias: Tensor) -> None:
        """Pools runs of `rate` tokens: each channel is a mean of their values, weighted by a softmax of their scores.

        The view `x` is [T, 2 * W], values and then scores, and `bias`, [rate, W] fp32, adds to the scores by a token's
        place in its run. `out` is [T, D], and has the mean so far. If W is 2 * D, runs overlap: a token's first D
        channels go to the next run, and the others to its own. `states` is [slots, 6, D] fp32.
        """

    @abstractmethod
    def stream_weights(self, x: Tensor, streams: int, scales: Tensor, bias: Tensor, rounds: int, eps: float) -> None:
        """Hyper-connections: turns the fp32 logits `x` into weights for n residual streams, in place.

        A row has n logits for reading the streams and then, optionally, n for writing them and n * n for mixing them.
        Each part is multiplied by its one of `scales`, and `bias` is added. They then become sigmoid + eps,
        2 * sigmoid, and a doubly stochastic matrix, by `rounds` of Sinkhorn's iteration from a softmax of each row.
        """

    @abstractmethod
    def adjust(self, logits: Tensor, rows: Tensor, ids: Tensor, penalty: Tensor, offset: Tensor) -> None:
        """For each distinct pair (rows[i], ids[i]): divides a positive logit by penalty[i], multiplies
        a negative one by it, then adds offset[i], which may be -inf. Indices are int32."""

    @abstractmethod
    def mask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        """Sets logits[rows[i], t] to -inf unless bit t % 32 of the int32 bitmask[i, t // 32] is set."""

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> Tensor:
        """A new [R, V] fp32 tensor."""

    @abstractmethod
    def sample(self, logits: Tensor, sampling: SamplingTensors) -> Tensor:
        """Chooses a token from each row: [R] int32, with -1 for a row that has NaN, +inf or only -inf.

        With z = (logits - max) / temperature, top-k keeps the k largest z, top-p then keeps the
        fewest largest whose share of what is left reaches p, and min-p keeps z >= log(min_p). Equal
        logits are kept or dropped together. The token is the argmax of z + noise, with ties to the
        lowest id; `reference.gumbel_noise` defines the noise. `logits` is left as it was.
        """

    def record(self, step: Callable[[], None]) -> Callable[[], None] | None:
        """Returns a quicker way to run `step`'s model ops on the same tensors, if this set has one.

        `step` is called once and computes nothing. The runner, not this method, captures CUDA graphs.
        """
        return None

    def between_ops(self, action: Callable[[], None]) -> None:
        """Runs other work, such as an all-reduce, at this point among the ops. A recording repeats it."""
        action()


def as_groups(x: Tensor) -> Tensor:
    """A view of [T, G, D], for an op that also takes [T, D]."""
    return x if x.ndim == 3 else x.unsqueeze(1)
