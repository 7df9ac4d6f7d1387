"""A family is one function from config.json to a spec. Defaults are those of transformers' config classes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from tokenwire_backend.models.rope import Rope, read_rope
from tokenwire_backend.models.settings import Settings
from tokenwire_backend.models.spec import LayerSpec, ModelSpec, Names
from tokenwire_kernels.ops import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def _standard(
    config: Settings,
    *,
    sizes: tuple[int, int, int, int, int],
    positions: int,
    kv_heads: int = 0,
    head_dim: int = 0,
    eps: float = 1e-6,
    tied: bool = False,
    activation: tuple[str, str] = ("hidden_act", "silu"),
) -> ModelSpec:
    """Llama's shape, so far without RoPE. `sizes` are the default vocabulary, width, MLP width, layers and heads."""
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    vocab_size, hidden_size, intermediate_size, layers, heads = map(config.count, keys, sizes)
    head_dim = config.count("head_dim", head_dim or hidden_size // heads)
    return ModelSpec(
        dtype=torch.float32,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_heads=heads,
        num_kv_heads=config.count("num_key_value_heads", kv_heads or heads),
        head_dim=head_dim,
        max_positions=config.count("max_position_embeddings", positions),
        layers=(LayerSpec(head_dim**-0.5, rope=None),) * layers,
        norm_eps=config.number("rms_norm_eps", eps),
        activation=config.choice(*activation, _ACTIVATIONS),
        tied_head=config.flag("tie_word_embeddings", tied),
    )


def _with_rope(spec: ModelSpec, config: Settings, theta: float = 1e4, *, phi: bool = False) -> ModelSpec:
    config.skip("rope_parameters")
    parameters = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    share = config.number("partial_rotary_factor", 1)
    if share > 1 or (share != 1 and not phi):
        config.refuse("partial_rotary_factor", "this architecture cannot turn that share of a head")
    rope = read_rope(
        parameters,
        theta=config.number("rope_theta", theta),
        dims=int(spec.head_dim * min(parameters.number("partial_rotary_factor", share), 1)),
        positions=spec.max_positions,
        original=int(config.optional("original_max_position_embeddings", 4096 if phi else 0)),
        phi=phi,
    )
    layers = tuple(replace(layer, rope=rope) for layer in spec.layers)
    return replace(spec, layers=layers, max_positions=rope.max_positions)


def _with_windows(spec: ModelSpec, config: Settings, window: float, slides: Callable[[int], bool]) -> ModelSpec:
    sliding = _sliding_layers(spec, config, slides)
    layers = [replace(layer, window=int(window) * each) for layer, each in zip(spec.layers, sliding, strict=True)]
    return replace(spec, layers=tuple(layers))


def _sliding_layers(spec: ModelSpec, config: Settings, slides: Callable[[int], bool]) -> list[bool]:
    """Follows `layer_types`, or the family's rule in configs from before that key."""
    if "layer_types" not in config:
        return [slides(index) for index in range(spec.num_layers)]
    kinds = config.items("layer_types")
    if len(kinds) != spec.num_layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        config.refuse("layer_types", f"it must list full_attention or sliding_attention for {spec.num_layers} layers")
    return [kind == "sliding_attention" for kind in kinds]


def _with_attention_bias(spec: ModelSpec, config: Settings) -> ModelSpec:
    bias = config.flag("attention_bias")
    return replace(spec, qkv_bias=bias, out_bias=bias)


def _with_experts(
    spec: ModelSpec, config: Settings, sparse: Sequence[bool], *, experts: int, chosen: int, size: int, normalize: bool
) -> ModelSpec:
    experts = config.count("num_local_experts", config.count("num_experts", experts))
    chosen = config.count("num_experts_per_tok", chosen)
    if chosen > experts:
        config.refuse("num_experts_per_tok", f"there are only {experts} experts")
    return replace(
        spec,
        layers=tuple(replace(layer, sparse=each) for layer, each in zip(spec.layers, sparse, strict=True)),
        intermediate_size=size if all(sparse) else spec.intermediate_size,
        experts=experts,
        experts_per_token=chosen,
        expert_size=size,
        normalize_experts=normalize,
    )


def _llama(config: Settings) -> ModelSpec:
    spec = _with_rope(_standard(config, sizes=(32000, 4096, 11008, 32, 32), positions=2048), config)
    return replace(_with_attention_bias(spec, config), mlp_bias=config.flag("mlp_bias"))


def _mistral(config: Settings) -> ModelSpec:
    spec = _with_rope(_standard(config, sizes=(32000, 4096, 14336, 32, 32), positions=131072, kv_heads=8), config)
    return _with_windows(spec, config, config.optional("sliding_window", 4096), lambda _: True)


def _mixtral(config: Settings) -> ModelSpec:
    spec = _standard(config, sizes=(32000, 4096, 14336, 32, 32), positions=131072, kv_heads=8, eps=1e-5)
    spec = _with_windows(_with_rope(spec, config, 1e6), config, config.optional("sliding_window"), lambda _: True)
    sparse = [True] * spec.num_layers
    spec = _with_experts(spec, config, sparse, experts=8, chosen=2, size=spec.intermediate_size, normalize=True)
    return replace(spec, names=Names(mixture="block_sparse_moe", expert=("w1", "w3", "w2")))


def _qwen_window(config: Settings) -> float:
    return config.optional("sliding_window", 4096) * config.flag("use_sliding_window")


def _qwen(config: Settings, head_dim: int) -> ModelSpec:
    spec = _standard(config, sizes=(151936, 4096, 22016, 32, 32), positions=32768, kv_heads=32, head_dim=head_dim)
    first = config.count("max_window_layers", 28, low=0)
    return _with_windows(_with_rope(spec, config), config, _qwen_window(config), lambda index: index >= first)


def _qwen2(config: Settings) -> ModelSpec:
    return replace(_qwen(config, head_dim=0), qkv_bias=True)


def _qwen3(config: Settings) -> ModelSpec:
    return replace(_with_attention_bias(_qwen(config, head_dim=128), config), qk_norm=True)


def _qwen3_moe(config: Settings) -> ModelSpec:
    spec = _with_rope(_standard(config, sizes=(151936, 2048, 6144, 24, 32), positions=32768, kv_heads=4), config)
    config.skip("max_window_layers")  # every release has it, and the model has never read it
    spec = _with_windows(spec, config, _qwen_window(config), lambda _: True)
    dense, step = config.items("mlp_only_layers"), config.count("decoder_sparse_step", 1)
    sparse = [index not in dense and (index + 1) % step == 0 for index in range(spec.num_layers)]
    size, normalize = config.count("moe_intermediate_size", 768), config.flag("norm_topk_prob")
    spec = _with_experts(spec, config, sparse, experts=128, chosen=8, size=size, normalize=normalize)
    return replace(_with_attention_bias(spec, config), qk_norm=True)


def _gemma(config: Settings, *, vocab_size: int, positions: int) -> ModelSpec:
    config.skip("hidden_act", "sliding_window_size")  # older spellings, which releases carry beside the real keys
    spec = _standard(
        config,
        sizes=(vocab_size, 2304, 9216, 26, 8),
        positions=positions,
        kv_heads=4,
        head_dim=256,
        tied=True,
        activation=("hidden_activation", "gelu_pytorch_tanh"),
    )
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    return replace(
        _with_attention_bias(spec, config),
        layers=tuple(replace(layer, attention_scale=scale) for layer in spec.layers),
        norm_offset=1.0,
        sandwich_norms=True,
        embedding_scale=spec.hidden_size**0.5,
        names=Names(
            attention_out_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_out_norm="post_feedforward_layernorm",
        ),
    )


def _gemma2(config: Settings) -> ModelSpec:
    spec = _with_rope(_gemma(config, vocab_size=256000, positions=8192), config)
    return replace(
        _with_windows(spec, config, config.optional("sliding_window", 4096), lambda index: index % 2 == 0),
        attention_cap=config.optional("attn_logit_softcapping", 50),
        logit_cap=config.optional("final_logit_softcapping", 30),
    )


def _gemma3(config: Settings) -> ModelSpec:
    spec = _gemma(config, vocab_size=262208, positions=131072)
    by_kind = config.section("rope_parameters")

    def rope(parameters: Settings, theta: float) -> Rope:
        return read_rope(parameters, theta=theta, dims=spec.head_dim, positions=spec.max_positions)

    local = rope(by_kind.section("sliding_attention"), config.number("rope_local_base_freq", 1e4))
    scaled = by_kind.section("full_attention")
    theta = scaled.number("rope_theta", config.number("rope_theta", 1e6))
    wide = rope(config.section("rope_scaling") if config.get("rope_scaling") else scaled, theta)
    for key in by_kind.unread():
        by_kind.refuse(key, "RoPE must be given under full_attention and sliding_attention")

    period, window = config.count("sliding_window_pattern", 6), int(config.optional("sliding_window", 4096))
    sliding = _sliding_layers(spec, config, lambda index: (index + 1) % period > 0)
    layers = [
        replace(layer, window=window, rope=local) if slides else replace(layer, rope=wide)
        for layer, slides in zip(spec.layers, sliding, strict=True)
    ]
    return replace(spec, layers=tuple(layers), qk_norm=True, logit_cap=config.optional("final_logit_softcapping"))


def _phi3(config: Settings) -> ModelSpec:
    spec = _with_rope(_standard(config, sizes=(32064, 3072, 8192, 32, 32), positions=4096, eps=1e-5), config, phi=True)
    spec = _with_windows(spec, config, config.optional("sliding_window"), lambda _: True)
    return replace(spec, names=Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",)))


def _gpt2(config: Settings) -> ModelSpec:
    config.skip("reorder_and_upcast_attn")  # scores are always fp32 here
    width, heads = config.count("n_embd", 768), config.count("n_head", 12)
    if width % heads:
        config.refuse("n_head", f"it must divide the width of {width}")
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx")
    depths = range(1, config.count("n_layer", 12) + 1)
    return ModelSpec(
        dtype=torch.float32,
        vocab_size=config.count("vocab_size", 50257),
        hidden_size=width,
        intermediate_size=config.count("n_inner", 4 * width),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=width // heads,
        max_positions=config.count("n_positions", 1024),
        layers=tuple(LayerSpec(scale / depth if by_depth else scale, rope=None) for depth in depths),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        activation=config.choice("activation_function", "gelu_new", _ACTIVATIONS),
        tied_head=config.flag("tie_word_embeddings", True),
        gated=False,
        layer_norm=True,
        learned_positions=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        names=Names(
            embedding="wte",
            position_embedding="wpe",
            final_norm="ln_f",
            layers="h",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            out="attn.c_proj",
            mlp_norm="ln_2",
            up=("mlp.c_fc",),
            down="mlp.c_proj",
            transposed=True,
        ),
    )


FAMILIES: dict[str, Callable[[Settings], ModelSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma3_text": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
}
