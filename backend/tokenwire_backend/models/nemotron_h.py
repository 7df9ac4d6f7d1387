"""Nemotron-H: each layer is one of Mamba 2, attention, an MLP or a mixture of experts.

Attention has no position embedding, and MLPs have no gate. The experts may work in a narrower, latent space.
"""

import math
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tokenwire_backend.layers import (
    MLP,
    Experts,
    GroupedQueryAttention,
    Layer,
    LMHead,
    Mamba2,
    MixtureOfExperts,
    RecurrentHeads,
    RMSNorm,
    Router,
    Scope,
    StepContext,
    TokenEmbedding,
)
from tokenwire_backend.layers.linear import ColumnParallelLinear, Sharded, column_parallel, row_parallel
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.decoder import Decoder
from tokenwire_backend.models.routing import read_sigmoid_router
from tokenwire_kernels.ops import CONV_TAPS

# By their letters in `hybrid_override_pattern`, and both spellings of their names in `layers_block_type`.
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "moe": "E", "mlp": "-"}
_EXPERT_KEYS = (
    *("n_routed_experts", "n_shared_experts", "num_experts_per_tok", "norm_topk_prob", "routed_scaling_factor"),
    *("moe_intermediate_size", "moe_shared_expert_intermediate_size", "moe_latent_size"),
)


class LatentMixture(MixtureOfExperts):
    """Every rank has both projections whole. The second is linear, so it can take a rank's term of the experts' sum."""

    def __init__(self, scope: Scope, router: Router, experts: Experts, shared: MLP, *, bias: bool) -> None:
        super().__init__(router, experts, shared)
        size, latent = shared.up.spec.shape[1], Sharded.whole(experts.up.spec.shape[2])
        self.narrow = ColumnParallelLinear(column_parallel(scope, ["fc1_latent_proj"], size, [latent], bias=bias))
        self.widen = ColumnParallelLinear(
            row_parallel(scope / "fc2_latent_proj", latent, size, bias=bias), output="mixed"
        )

    def routed(self, step: StepContext, x: Tensor) -> Tensor:
        return self.widen(step, self.experts(step, self.narrow(step, x), *self.router.route(step, x)))


class NemotronHBlock(Layer):
    def __init__(self, norm: RMSNorm, mixer: Layer) -> None:
        self.norm = norm
        self.mixer = mixer

    def forward(self, step: StepContext, update: Tensor | None, residual: Tensor) -> Tensor:
        return self.mixer(step, self.norm(step, update, residual))


class NemotronH(Decoder):
    renames: ClassVar[Mapping[str, str]] = {r"^embedding\.": "embeddings."}

    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        super().__init__(config, scope)
        # Published configs carry these, though they are only for training or for other kernels, or are never read.
        config.skip("rope_theta", "partial_rotary_factor", "norm_eps", "num_logits_to_keep", "rescale_prenorm_residual")
        config.skip("moe_shared_expert_overlap", "num_nextn_predict_layers", "rms_norm_eps")
        config.require("attention_head_dim", config.heads.head_dim)
        size, self.eps = config.hidden_size, config.number("layer_norm_epsilon")
        self.embed_tokens = TokenEmbedding(scope / "embeddings", config.vocab_size, size)
        self.lm_head = LMHead(scope / "lm_head", self.embed_tokens, tied=config.tie_word_embeddings)
        self.max_positions = config.max_position_embeddings
        builders = {"M": self.build_mamba, "*": self.build_attention, "E": self.build_experts, "-": self.build_mlp}
        self.layers = []
        for index, letter in enumerate(self.read_pattern()):
            layer = scope / "layers" / index
            self.layers.append(
                NemotronHBlock(RMSNorm(layer / "norm", size, self.eps), builders[letter](layer / "mixer"))
            )
        self.norm = RMSNorm(scope / "norm_f", size, self.eps)
        if not self.find(Router):
            config.skip(*_EXPERT_KEYS)

    def read_pattern(self) -> str:
        config, key = self.config, "hybrid_override_pattern"
        pattern = str(config.get(key, ""))
        if key not in config or "layers_block_type" in config:
            key = "layers_block_type"
            pattern = "".join(_LETTERS.get(str(name), "?") for name in config.items(key))
        if len(pattern) != config.num_layers or set(pattern) - set(_LETTERS.values()) or "*" not in pattern:
            config.refuse(key, f"it must list {config.num_layers} layers of known kinds, with attention among them")
        return pattern

    def build_mamba(self, scope: Scope) -> Layer:
        config = self.config
        config.require("conv_kernel", CONV_TAPS)
        config.require("mamba_hidden_act", "silu")
        config.require("mamba_proj_bias", config.flag("use_bias"), False)
        for key in ("mamba_n_groups", "mamba_d_conv", "mamba_dt_limit", "mamba_conv_bias"):
            config.require(key, None)  # older spellings of keys that are read here
        heads = RecurrentHeads(
            num_heads=config.count("mamba_num_heads"),
            num_key_heads=config.count("n_groups"),
            key_dim=config.count("ssm_state_size"),
            value_dim=config.count("mamba_head_dim"),
        )
        if heads.num_heads % heads.num_key_heads:
            config.refuse("n_groups", f"it must divide the {heads.num_heads} Mamba heads")
        bias, conv_bias = config.flag("use_bias"), config.flag("use_conv_bias")
        return Mamba2(
            scope, config.hidden_size, heads, self.eps, bias=bias, conv_bias=conv_bias, dt_limit=self.dt_limit()
        )

    def dt_limit(self) -> tuple[float, float]:
        match self.config.get("time_step_limit"):
            case [int() | float() as low, {"__float__": "Infinity"}] if low >= 0:  # as transformers writes it
                high = math.inf
            case [int() | float() as low, int() | float() as high] if 0 <= low <= high:
                pass
            case _:
                self.config.refuse("time_step_limit", "it must be a lower and an upper limit")
        return low, high

    def build_attention(self, scope: Scope) -> Layer:
        config = self.config
        names = ("q_proj", "k_proj", "v_proj")
        return GroupedQueryAttention(scope, config.hidden_size, config.heads, qkv=names, out="o_proj", rope=None)

    def build_mlp(self, scope: Scope, size_key: str = "intermediate_size") -> MLP:
        config = self.config
        sizes, activation = (config.hidden_size, config.count(size_key)), config.activation("mlp_hidden_act")
        return MLP(
            scope, *sizes, activation, up=["up_proj"], down="down_proj", gated=False, bias=config.flag("mlp_bias")
        )

    def build_experts(self, scope: Scope) -> Layer:
        config = self.config
        config.require("n_shared_experts", 1)
        router = read_sigmoid_router(config, scope / "gate")
        sizes = config.count("moe_latent_size", config.hidden_size), config.count("moe_intermediate_size")
        activation = config.activation("mlp_hidden_act")
        experts = Experts(scope / "experts", *sizes, activation, router.num_experts, up=["up_proj"])
        shared = self.build_mlp(scope / "shared_experts", "moe_shared_expert_intermediate_size")
        if "moe_latent_size" in config:
            return LatentMixture(scope, router, experts, shared, bias=config.flag("mlp_bias"))
        return MixtureOfExperts(router, experts, shared)
