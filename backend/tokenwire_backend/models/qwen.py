"""Qwen2 and 2.5: Llama with a bias on queries, keys and values. Qwen3: with a QK norm instead, dense or MoE."""

from tokenwire_backend.layers import GroupedQueryAttention, Layer, MixtureOfExperts, Scope
from tokenwire_backend.models.llama import Llama


class Qwen2(Llama):
    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("q_proj", "k_proj", "v_proj"),
            out="o_proj",
            rope=self.rope,
            window=self.window(index),
            qkv_bias=True,
        )

    def window(self, index: int) -> int:
        size = self.config.window(index, default=self.slides_by_default(index))
        return size if self.config.flag("use_sliding_window") else 0

    def slides_by_default(self, index: int) -> bool:
        return index >= self.config.count("max_window_layers", low=0)


class Qwen3(Qwen2):
    def build_attention(self, scope: Scope, index: int) -> Layer:
        config = self.config
        config.skip("use_qk_norm")  # Qwen3-Coder's config states it, and transformers applies the norm regardless
        return GroupedQueryAttention(
            scope,
            config.hidden_size,
            config.heads,
            qkv=("q_proj", "k_proj", "v_proj"),
            out="o_proj",
            rope=self.rope,
            window=self.window(index),
            q_norm=self.build_norm(scope / "q_norm", config.heads.head_dim),
            k_norm=self.build_norm(scope / "k_norm", config.heads.head_dim),
            qkv_bias=config.flag("attention_bias"),
            out_bias=config.flag("attention_bias"),
        )


class Qwen3Moe(Qwen3):
    def build_mlp(self, layer_scope: Scope, index: int) -> Layer:
        config = self.config
        num_experts, top_k = config.num_experts()
        experts = MixtureOfExperts(
            layer_scope / "mlp",
            config.hidden_size,
            config.count("moe_intermediate_size"),
            config.activation("hidden_act"),
            router="gate",
            gate_up=("gate_proj", "up_proj"),
            down="down_proj",
            num_experts=num_experts,
            top_k=top_k,
            normalize=config.flag("norm_topk_prob"),
        )
        every = config.count("decoder_sparse_step")
        is_dense = index in config.items("mlp_only_layers") or (index + 1) % every > 0
        return super().build_mlp(layer_scope, index) if is_dense else experts

    def slides_by_default(self, index: int) -> bool:
        self.config.skip("max_window_layers")  # published configs have it, but this model has never read it
        return True
