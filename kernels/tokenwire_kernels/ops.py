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

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from tokenwire_kernels.arguments import (
    BIAS_MARGIN,
    CONV_TAPS,
    MAX_STREAMS,
    PADDING,
    SILU_LIMIT,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    AttentionParams,
    KVCache,
    LatentCache,
    LoraStack,
    NormParams,
    PackedWeight,
    RecentTokens,
    RecurrenceParams,
    RoutingParams,
    SamplingTensors,
    TokenBatch,
    as_groups,
)
from tokenwire_kernels.weight import FusedWeight, Quantization, Weight

__all__ = [
    "BIAS_MARGIN",
    "CONV_TAPS",
    "MAX_STREAMS",
    "PADDING",
    "SILU_LIMIT",
    "SWIGLU_ALPHA",
    "SWIGLU_LIMIT",
    "Activation",
    "AttentionParams",
    "KVCache",
    "Kernels",
    "LatentCache",
    "LoraStack",
    "NormParams",
    "PackedWeight",
    "RecentTokens",
    "RecurrenceParams",
    "RoutingParams",
    "SamplingTensors",
    "TokenBatch",
    "as_groups",
]


class Kernels(ABC):
    name: str
    batch_invariant: bool
    device: torch.device
    fp8_arithmetic = False
    """Whether `linear` and `experts` round their inputs to FP8 for the weights that `quantize.fp8_span` names."""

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
        integer_inputs: bool = True,
    ) -> PackedWeight:
        """Lays out a host weight [out, in], or a stack of experts [experts, out, in], on the device.

        A stack's bias is [experts, out].
        The first half of a gated weight's rows is the gate. `quantize` converts a float weight as it
        is packed. `dtype` is the model's float type, which LoRA weights are stored in; a float weight's
        own type is the default. With `integer_inputs`, a kernel set may quantize the inputs of integer weights.
        Nothing refers to the arguments afterwards.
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
        A row whose adapter is PADDING need not be computed.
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

    def sum_in_order(self, out: Tensor, terms: Tensor) -> None:
        """out = terms[0] + terms[1] + ..., rounded after each addition. Call it only through `between_ops`."""
        first, second, *others = terms
        torch.add(first, second, out=out)
        for term in others:
            out.add_(term)

    def record(self, step: Callable[[], None]) -> Callable[[], None] | None:
        """Returns a quicker way to run `step`'s model ops on the same tensors, if this set has one.

        `step` is called once and computes nothing. The runner, not this method, captures CUDA graphs.
        """
        return None

    def between_ops(self, action: Callable[[], None]) -> None:
        """Runs other work, such as an all-reduce, at this point among the ops. A recording repeats it."""
        action()
