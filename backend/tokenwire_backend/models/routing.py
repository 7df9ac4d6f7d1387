"""Reads the routing that DeepSeek introduced, which GLM, Kimi and Nemotron use too."""

from tokenwire_backend.layers import Router, Scope
from tokenwire_backend.models.config import ModelConfig
from tokenwire_kernels.ops import RoutingParams


def read_sigmoid_router(config: ModelConfig, scope: Scope) -> Router:
    """Sigmoid scores, a bias that balances the load but does not weigh, and a choice among the best groups."""
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    config.require("moe_router_dtype", "float32")
    num_experts, top_k = config.num_experts("n_routed_experts")
    params = RoutingParams(
        "sigmoid", config.flag("norm_topk_prob"), config.number("routed_scaling_factor"), *read_groups(config)
    )
    return Router(scope, config.hidden_size, num_experts, top_k, params, score_bias=scope / "e_score_correction_bias")


def read_groups(config: ModelConfig) -> tuple[int, int]:
    """How many groups the experts form, and how many of those a token may use."""
    num_experts, top_k = config.num_experts("n_routed_experts")
    groups, top_groups = config.count("n_group", 1), config.count("topk_group", 1)
    if num_experts % groups or (groups > 1 and num_experts == groups):
        config.refuse("n_group", f"it must cut the {num_experts} experts into equal groups of two or more")
    if top_groups > groups or top_groups * num_experts // groups < top_k:
        config.refuse("topk_group", f"it must be at most n_group, and those groups must hold {top_k} experts")
    return groups, top_groups
