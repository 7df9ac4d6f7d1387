"""DeepSeek V4: attention over a window and over pooled runs of tokens, and four residual streams.

Every layer is a mixture of experts. In the first few, a token's id alone decides its experts. Tensors go by DeepSeek's
own names.
"""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from tokenwire_backend.layers import (
    MLP,
    Experts,
    Layer,
    LMHead,
    MixtureOfExperts,
    RMSNorm,
    RotaryEmbedding,
    Router,
    Scope,
    StepContext,
    TokenEmbedding,
    Vector,
)
from tokenwire_backend.layers.compressed_attention import (
    MIN_RATE,
    CompressedAttention,
    CompressedHeads,
    Compressor,
    EntryIndexer,
)
from tokenwire_backend.layers.hyper_connection import HyperConnection, StreamSettings
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.decoder import Carried, Decoder
from tokenwire_backend.models.rope import build_rope, rope_section
from tokenwire_backend.weights.json_config import JsonConfig
from tokenwire_backend.weights.specs import VectorSpec
from tokenwire_kernels.ops import MAX_STREAMS, SILU_LIMIT, RoutingParams

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_KINDS = {0: "sliding_attention", 4: _SPARSE, 128: _HEAVY}  # by their usual rates
_LIMITS = {"hc_mult": MAX_STREAMS, "hc_sinkhorn_iters": 1000, "index_topk": 1 << 16, "sliding_window": 1 << 20}


class DeepseekV4Layer(Layer):
    def __init__(
        self, attention_input: HyperConnection, attention: Layer, mlp_input: HyperConnection, mlp: Layer
    ) -> None:
        self.attention_input = attention_input
        self.attention = attention
        self.mlp_input = mlp_input
        self.mlp = mlp

    def forward(self, step: StepContext, streams: Tensor, spare: Tensor) -> Tensor:
        update = self.attention(step, self.attention_input.read(step, streams))
        self.attention_input.write(step, spare, streams, update)
        self.mlp_input.write(step, streams, spare, self.mlp(step, self.mlp_input.read(step, spare)))
        return streams


class DeepseekV4(Decoder):
    norm: HyperConnection
    carried_dtype = torch.float32
    renames: ClassVar[Mapping[str, str]] = {
        # From transformers' names, which adapters have too.
        r"^embed_tokens\.": "embed.",
        r"^lm_head\.": "head.",
        r"\.self_attn\.": ".attn.",
        r"\.mlp\.": ".ffn.",
        r"\.input_layernorm\.": ".attn_norm.",
        r"\.post_attention_layernorm\.": ".ffn_norm.",
        r"\.compressor\.indexer\.(scorer\.)?(?=weights_proj|q_b_proj)": ".indexer.",
        r"\.compressor\.indexer\.": ".indexer.compressor.",
        r"\.compressor\.gate_proj\.": ".compressor.wgate.",
        r"\.compressor\.kv_norm\.": ".compressor.norm.",
        r"\.attn\.norm\.": ".attn.kv_norm.",
        r"\.(q_a|q_b|kv|o_a|o_b)_proj\.": r".w\1.",
        r"\.q_a_norm\.": ".q_norm.",
        r"\.position_bias$": ".ape",
        r"\.sinks$": ".attn_sink",
        r"\.e_score_correction_bias$": ".bias",
        r"(?<=shared_experts\.)gate_proj": "w1",
        r"(?<=shared_experts\.)down_proj": "w2",
        r"(?<=shared_experts\.)up_proj": "w3",
        r"\.(attn|ffn)_hc\.": r".hc_\1_",
        r"^hc_head\.hc_": "hc_head_",
        # From DeepSeek's, where those are no module's weight or scale.
        r"(hc_\w+)_fn$": r"\1.weight",
        r"(hc_\w+)_base$": r"\1.base",
        r"(hc_\w+)_scale$": r"\1.scales",
        r"\.scale$": ".weight_scale_inv",
    }

    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        super().__init__(config, scope)
        config.skip("num_nextn_predict_layers", "expert_dtype")
        for key, limit in _LIMITS.items():
            if config.count(key) > limit:
                config.refuse(key, f"it may be at most {limit}")
        size, self.eps = config.hidden_size, config.number("rms_norm_eps")
        self.streams = StreamSettings(
            config.count("hc_mult"), size, config.count("hc_sinkhorn_iters"), config.number("hc_eps"), self.eps
        )
        self.carried_widths = (self.streams.count * size, 0)
        self.embed_tokens = TokenEmbedding(scope / "embed", config.vocab_size, size)
        self.lm_head = LMHead(scope / "head", self.embed_tokens, tied=config.tie_word_embeddings)
        self.window_rope, self.compressed_rope = self.build_ropes()
        self.max_positions = config.max_position_embeddings
        self.layers = [self.build_layer(scope / "layers" / index, index) for index in range(config.num_layers)]
        self.norm = HyperConnection(
            scope / "hc_head", self.streams, RMSNorm(scope / "norm", size, self.eps), writes=False
        )

    def embed(self, step: StepContext) -> Carried:
        rows = step.scratch("streams", self.carried_widths[0], torch.float32)
        streams = self.by_stream(rows)
        step.kernels.multiply_add(streams, self.embed_tokens(step)[:, None].expand(streams.shape))
        return rows, None

    def run_layer(self, step: StepContext, index: int, carried: Carried) -> Carried:
        spare = step.scratch("spare", self.carried_widths[0], torch.float32)
        self.layers[index](step, self.by_stream(carried[0]), self.by_stream(spare))
        return carried

    def final_states(self, step: StepContext, carried: Carried) -> Tensor:
        return self.norm.read(step, self.by_stream(carried[0]))

    def by_stream(self, rows: Tensor) -> Tensor:
        return rows.view(len(rows), self.streams.count, -1)

    def build_layer(self, scope: Scope, index: int) -> Layer:
        size = self.config.hidden_size
        return DeepseekV4Layer(
            HyperConnection(scope / "hc_attn", self.streams, RMSNorm(scope / "attn_norm", size, self.eps)),
            self.build_attention(scope / "attn", index),
            HyperConnection(scope / "hc_ffn", self.streams, RMSNorm(scope / "ffn_norm", size, self.eps)),
            self.build_experts(scope / "ffn", index),
        )

    def build_attention(self, scope: Scope, index: int) -> Layer:
        config, size, rope = self.config, self.config.hidden_size, self.compressed_rope
        config.require("num_key_value_heads", 1)
        heads = CompressedHeads(
            num_heads=config.heads.num_heads,
            head_dim=config.heads.head_dim,
            query_rank=config.count("q_lora_rank"),
            num_groups=config.count("o_groups"),
            output_rank=config.count("o_lora_rank"),
        )
        if heads.num_heads % heads.num_groups:
            config.refuse("o_groups", f"it must divide the {heads.num_heads} attention heads")
        (kind, rate), compressor, indexer = self.read_compression(index), None, None
        if rate:
            compressor = Compressor(
                scope / "compressor", size, heads.head_dim, rate, rope, self.eps, overlap=kind == _SPARSE
            )
        index_sizes = config.count("index_n_heads"), config.count("index_topk")
        key_size = config.count("index_head_dim", low=self.rope_dim())
        if kind == _SPARSE:
            keys = Compressor(scope / "indexer.compressor", size, key_size, rate, rope, self.eps, overlap=True)
            indexer = EntryIndexer(scope / "indexer", size, heads.query_rank, *index_sizes, keys)
        return CompressedAttention(
            scope,
            size,
            heads,
            window=config.count("sliding_window"),
            rope=rope if rate else self.window_rope,
            eps=self.eps,
            compressor=compressor,
            indexer=indexer,
        )

    def read_compression(self, index: int) -> tuple[str, int]:
        """A layer's kind, and how many tokens it pools into an entry. 0 is none."""
        config, ratios = self.config, self.config.items("compress_ratios")
        default = _SPARSE if index >= 2 and index % 2 else _HEAVY
        if ratios:
            if len(ratios) < config.num_layers or ratios[index] not in tuple(_KINDS):
                config.refuse("compress_ratios", f"it must list 0, 4 or 128 for {config.num_layers} layers")
            default = _KINDS[ratios[index]]
        kind = config.layer_kind("layer_types", index, _KINDS.values(), default)
        usual, rates = next(rate for rate, each in _KINDS.items() if each == kind), config.section("compress_rates")
        if usual and (rate := rates.count(kind, usual, low=MIN_RATE)) > config.max_position_embeddings:
            rates.refuse(kind, "it must fit the context")
        return kind, usual and rate

    def build_experts(self, scope: Scope, index: int) -> Layer:
        config, size = self.config, self.config.hidden_size
        for key, value in {"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "hidden_act": "silu"}.items():
            config.require(key, value)
        for key, number in {"norm_topk_prob": True, "n_shared_experts": 1, "swiglu_limit": SILU_LIMIT}.items():
            config.require(key, number)
        (num_experts, top_k), inner = config.num_experts("n_routed_experts"), config.count("moe_intermediate_size")
        params, kinds = (
            RoutingParams("sqrt_softplus", True, config.number("routed_scaling_factor")),
            ("hash_moe", "moe"),
        )
        default = kinds[index >= config.count("num_hash_layers", 3, low=0)]
        if config.layer_kind("mlp_layer_types", index, kinds, default) == "moe":
            router = Router(scope / "gate", size, num_experts, top_k, params, score_bias=scope / "gate.bias")
        else:
            table = VectorSpec((scope / "gate.tid2eid").name, config.vocab_size, 0.0, columns=top_k, integers=True)
            router = Router(scope / "gate", size, num_experts, top_k, params, table=Vector(table))
        return MixtureOfExperts(
            router,
            Experts(scope / "experts", size, inner, "clamped_silu", num_experts, up=("w1", "w3"), down="w2"),
            MLP(scope / "shared_experts", size, inner, "clamped_silu", up=("w1", "w3"), down="w2"),
        )

    def rope_dim(self) -> int:
        config, head_dim = self.config, self.config.heads.head_dim
        fraction = config.number("partial_rotary_factor", config.count("qk_rope_head_dim", head_dim // 8) / head_dim)
        if (size := int(head_dim * fraction)) % 2 or not 0 < size <= head_dim:
            config.refuse("qk_rope_head_dim", "RoPE must turn an even number of a head's dims")
        return size

    def build_ropes(self) -> tuple[RotaryEmbedding, RotaryEmbedding]:
        """Published configs have one scaling, which is for the layers that pool. transformers saves both RoPEs."""
        config, scaling = self.config, rope_section(self.config)
        plain, scaled = JsonConfig({}, config.source), scaling
        if "main" in scaling and "compress" in scaling:
            plain, scaled = scaling.section("main"), scaling.section("compress")
        elif "yarn" in (scaling.get("type"), scaling.get("rope_type")):
            scaled = JsonConfig({"attention_factor": 1.0, **scaling.values}, config.source, "rope_scaling.")
        for section in (plain, scaled):
            section.skip("partial_rotary_factor")
        return (
            build_rope(config, plain, config.number("rope_theta"), self.rope_dim()),
            build_rope(config, scaled, config.number("compress_rope_theta"), self.rope_dim()),
        )
