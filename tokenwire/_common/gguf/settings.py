"""An architecture's metadata in a GGUF file, and the settings that most families share."""

import math
from typing import Any

from tokenwire._common.gguf.header import GgufHeader
from tokenwire.errors import SetupError

_YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}

Config = dict[str, Any]


class Settings:
    """The metadata under the architecture's name. It remembers which keys were read, so the rest can be reported."""

    def __init__(self, header: GgufHeader, architecture: str) -> None:
        self.header = header
        self._prefix = f"{architecture}."
        self.unread = {key for key in header.metadata if key.startswith(self._prefix)}

    def key(self, name: str) -> str:
        self.unread.discard(self._prefix + name)
        return self._prefix + name

    def get(self, name: str, kind: type, default: Any = None) -> Any:
        return self.header.get(self.key(name), kind, default)

    def count(self, name: str, default: int | None = None) -> int:
        value: int = self.header.require(self.key(name), int) if default is None else self.get(name, int, default)
        if value < 1:
            self.header.refuse(self.key(name), "it must be at least 1")
        return value

    def skip(self, *names: str) -> None:
        """For keys that repeat others, or have no effect here."""
        for name in names:
            self.key(name)

    def by_layer(self, name: str, num_layers: int, default: int | None = None) -> list[int]:
        """A count or a flag that is stored once, or for each layer."""
        key = self.key(name)
        value = self.header.require(key, object) if default is None else self.header.get(key, object, default)
        values = value[:num_layers] if isinstance(value, list) else [value] * num_layers
        if len(values) < num_layers or not all(isinstance(each, int) and each >= 0 for each in values):
            self.header.refuse(key, f"it must be a count, or one for each of the {num_layers} layers")
        return values

    def one_count(self, name: str, values: list[int]) -> int:
        """What some entries of a `by_layer` list all are."""
        if len(set(values)) != 1 or not values[0]:
            self.header.refuse(self.key(name), "layers of one kind must agree on it")
        return values[0]

    def layers_with(self, tensor: str, num_layers: int) -> list[int]:
        return [index for index in range(num_layers) if self.has_tensor(f"blk.{index}.{tensor}")]

    def has_tensor(self, name: str) -> bool:
        return name in self.header.tensors

    def vector(self, name: str) -> list[float]:
        if not self.has_tensor(name) or math.prod(self.header.tensors[name].shape) > 1 << 14:
            raise SetupError(f"{self.header.path} needs {name}, with a factor for each RoPE frequency")
        return [float(value) for value in self.header.tensors[name].read_vector()]


def decoder_config(settings: Settings, config: Config, theta: float = 1e4, *, partial_rope: bool = False) -> Config:
    """For a family whose layers all have one kind of grouped-query attention, with RoPE."""
    num_heads = config["num_attention_heads"]
    head_dim = settings.count("attention.key_length", config["hidden_size"] // num_heads)
    rotated = settings.count("rope.dimension_count", head_dim)
    if settings.count("attention.value_length", head_dim) != head_dim:
        settings.header.refuse(settings.key("attention.value_length"), f"it must equal the keys' {head_dim}")
    if rotated != head_dim and not partial_rope:
        settings.header.refuse(settings.key("rope.dimension_count"), f"it must equal the head size of {head_dim}")
    has_dense = settings.get("feed_forward_length", object) or not settings.get("expert_count", int)
    return {
        "head_dim": head_dim,
        "num_key_value_heads": settings.count("attention.head_count_kv", num_heads),
        "intermediate_size": settings.count("feed_forward_length" if has_dense else "expert_feed_forward_length"),
        "rms_norm_eps": norm_eps(settings),
        "rope_parameters": {"rope_theta": settings.get("rope.freq_base", float, theta), **rope_scaling(settings)},
    } | ({"partial_rotary_factor": rotated / head_dim} if rotated != head_dim else {})


def norm_eps(settings: Settings) -> Any:
    return settings.header.require(settings.key("attention.layer_norm_rms_epsilon"), float)


def in_bfloat16(config: Config) -> Config:
    """For a family that is trained in bfloat16, whose activations may overflow float16."""
    return {"dtype": "float32" if config["dtype"] == "float32" else "bfloat16"}


def sliding_layers(settings: Settings, num_layers: int, period: int) -> list[str]:
    """`layer_types`. Unless the file says otherwise, every `period`th layer sees the whole context."""
    pattern = settings.get("attention.sliding_window_pattern", object, period)
    if not isinstance(pattern, list):
        period = settings.count("attention.sliding_window_pattern", period)
        pattern = [(index + 1) % period for index in range(num_layers)]
    return ["sliding_attention" if slides else "full_attention" for slides in pattern]


def rope_scaling(settings: Settings) -> Config:
    kind = settings.get("rope.scaling.type", str, "linear")
    factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float))
    original = settings.get("rope.scaling.original_context_length", int)
    if settings.has_tensor("rope_freqs.weight"):
        # Llama 3's scaling is stored as a divisor for each frequency, which is LongRoPE with one set of factors.
        factors = settings.vector("rope_freqs.weight")
        return {"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1.0}
    if kind == "longrope" or settings.has_tensor("rope_factors_long.weight"):
        return {
            "rope_type": "longrope",
            "short_factor": settings.vector("rope_factors_short.weight"),
            "long_factor": settings.vector("rope_factors_long.weight"),
            "attention_factor": settings.get("rope.scaling.attn_factor", float),
            "original_max_position_embeddings": original,
        }
    if kind == "none" or not factor:
        return {"rope_type": "default"}
    if kind == "yarn":
        tuned = {name: settings.get(f"rope.scaling.{key}", float) for key, name in _YARN_KEYS.items()}
        return {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original, **tuned}
    return {"rope_type": kind, "factor": factor}


def experts_config(settings: Settings) -> Config:
    if not settings.get("expert_count", int):
        settings.key("expert_used_count")
        return {}
    return {
        "num_local_experts": settings.count("expert_count"),
        "num_experts_per_tok": settings.count("expert_used_count"),
    }


def require_gating(settings: Settings, function: str) -> None:
    """How the router's logits become scores. Many files leave it out."""
    wanted = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}[function]
    if settings.get("expert_gating_func", int) not in (None, 0, wanted):
        settings.header.refuse(settings.key("expert_gating_func"), f"this model needs {wanted}, for {function}")


def grouped_routing(settings: Settings, groups: tuple[int, int] = (1, 1)) -> Config:
    """The routing that DeepSeek introduced. `groups` is for files from before they were recorded."""
    return {
        "n_routed_experts": settings.count("expert_count"),
        "num_experts_per_tok": settings.count("expert_used_count"),
        "n_shared_experts": settings.get("expert_shared_count", int, 0),
        "moe_intermediate_size": settings.count("expert_feed_forward_length"),
        "n_group": settings.get("expert_group_count", int) or groups[0],
        "topk_group": settings.get("expert_group_used_count", int) or groups[1],
        "routed_scaling_factor": settings.get("expert_weights_scale", float) or 1.0,
        "norm_topk_prob": settings.get("expert_weights_norm", bool, False),
    }
