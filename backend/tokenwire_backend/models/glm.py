"""GLM-4.5: DeepSeek V3's experts with grouped-query attention. GLM-5: DeepSeek V3.2, whose layers share indexers."""

from tokenwire_backend.layers import GroupedQueryAttention, Layer, RotaryEmbedding, Scope, SparseIndexer
from tokenwire_backend.models.deepseek import DeepseekV3, DeepseekV32
from tokenwire_backend.models.rope import read_rope

_INDEXER_TYPES = {"F": "full", "S": "shared"}


class Glm4Moe(DeepseekV3):
    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        size, has_norm = config.heads.head_dim, config.flag("use_qk_norm")
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("q_proj", "k_proj", "v_proj"),
            out="o_proj",
            rope=self.rope,
            q_norm=self.build_norm(scope / "q_norm", size) if has_norm else None,
            k_norm=self.build_norm(scope / "k_norm", size) if has_norm else None,
            qkv_bias=config.flag("attention_bias"),
        )

    def build_rope(self) -> RotaryEmbedding:
        return read_rope(self.config, default_fraction=0.5)


class GlmMoeDsa(DeepseekV32):
    def build_indexer(self, scope: Scope, index: int, *, rope_interleaved: bool = True) -> SparseIndexer | None:
        if self.has_indexer(index):
            return super().build_indexer(scope, index, rope_interleaved=rope_interleaved)
        if index == 0:
            self.config.refuse("indexer_types", "the first layer has no earlier indexer to share")
        self.unused_tensors += rf"|^layers\.{index}\.self_attn\.indexer\."
        return None

    def may_start_stage(self, index: int) -> bool:
        return self.has_indexer(index)

    def has_indexer(self, index: int) -> bool:
        config = self.config
        offset, every = config.count("index_skip_topk_offset", 2, low=0), config.count("index_topk_freq", 1)
        default = "shared" if max(index - offset + 1, 0) % every else "full"
        if isinstance(pattern := config.get("index_topk_pattern"), str):
            if len(pattern) != config.num_layers or set(pattern) - _INDEXER_TYPES.keys():
                config.refuse("index_topk_pattern", f"it must have an F or an S for {config.num_layers} layers")
            default = _INDEXER_TYPES[pattern[index]]
        else:
            default = config.layer_kind("index_topk_pattern", index, _INDEXER_TYPES.values(), default)
        return config.layer_kind("indexer_types", index, _INDEXER_TYPES.values(), default) == "full"
