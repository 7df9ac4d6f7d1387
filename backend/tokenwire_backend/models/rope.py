"""Reads a config's RoPE settings, old spelling or new. transformers computes the frequencies of each scaling."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tokenwire_backend.layers import RotaryEmbedding
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.weights.json_config import JsonConfig

ROPE_TYPES = {name: name for name in ("default", "linear", "dynamic", "llama3", "yarn", "longrope")}

_REQUIRED = {"linear": ["factor"], "dynamic": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}
_OPTIONAL = {
    "yarn": ["factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"],
    "longrope": ["factor", "attention_factor"],
}


def rope_section(config: ModelConfig) -> JsonConfig:
    """The scaling in force. People also add the older key by hand to a newer config."""
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_rope(
    config: ModelConfig,
    *,
    rope_types: Mapping[str, str] = ROPE_TYPES,
    head_dim: int = 0,
    default_fraction: float | None = None,
    skipped: Sequence[str] = (),
) -> RotaryEmbedding:
    """The one RoPE that all of a model's layers share. With a `default_fraction`, it may rotate only part of each head.

    `skipped` are keys of the scaling that the caller has dealt with.
    """
    default_theta = config.number("rope_theta", config.default_theta)
    theta, parameters = config.section("rope_parameters").number("rope_theta", default_theta), rope_section(config)
    parameters.skip(*skipped)
    fraction = default_fraction or 1.0
    for section in (config, parameters):
        fraction = section.number("partial_rotary_factor", fraction)
        if fraction > 1 or (fraction < 1 and not default_fraction):
            section.refuse("partial_rotary_factor", "this architecture cannot rotate that fraction of a head")
    return build_rope(config, parameters, theta, int((head_dim or config.heads.head_dim) * fraction), rope_types)


def read_mrope(
    config: ModelConfig, sections: Sequence[int], *, interleaved: bool, default_fraction: float | None = None
) -> RotaryEmbedding:
    """Qwen's multimodal RoPE turns some dims by an image's row and column. In text, those all equal the position.

    `sections` is the default for how many frequencies turn by time, by the row and by the column.
    """
    rope_types, skipped = ROPE_TYPES | {"mrope": "default"}, ("mrope_section", "mrope_interleaved")
    rope = read_rope(config, rope_types=rope_types, default_fraction=default_fraction, skipped=skipped)
    parameters = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    sections = parameters.items("mrope_section") or sections
    if len(sections) != 3 or not all(type(each) is int and 0 <= each <= 1024 for each in sections):
        parameters.refuse("mrope_section", "it must be three counts")
    if interleaved:
        rope.axes = tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(3 * max(sections)))
    else:
        rope.axes = tuple(axis for axis, count in enumerate(sections) for _ in range(count))
    return rope


def build_rope(
    config: ModelConfig, parameters: JsonConfig, theta: float, dims: int, rope_types: Mapping[str, str] = ROPE_TYPES
) -> RotaryEmbedding:
    """`parameters` is a section such as `rope_scaling`. Its own `rope_theta`, if it has one, replaces `theta`."""
    positions = config.max_position_embeddings
    original = parameters.count("original_max_position_embeddings", positions)
    original = int(config.optional("original_max_position_embeddings")) or original
    kind = parameters.choice("rope_type" if "rope_type" in parameters else "type", rope_types, "default")

    settings: dict[str, Any] = {
        "rope_theta": parameters.number("rope_theta", theta),
        "original_max_position_embeddings": original,
        "factor": 1.0 if kind == "default" else positions / original,
    }
    settings |= {key: parameters.number(key) for key in _REQUIRED.get(kind, [])}
    settings |= {key: value for key in _OPTIONAL.get(kind, []) if (value := parameters.optional(key))}
    if kind == "yarn":
        settings["truncate"] = parameters.flag("truncate", True)
    if kind == "proportional":  # the other dims get a frequency of 0
        settings |= {key: parameters.number(key, 1.0) for key in ("partial_rotary_factor", "factor")}
        if settings["partial_rotary_factor"] > 1:
            parameters.refuse("partial_rotary_factor", "it must be at most 1")
    if kind == "longrope":
        settings |= {key: parameters.numbers(key, -(-dims // 2)) for key in ("short_factor", "long_factor")}
    if settings["rope_theta"] <= 1:
        parameters.refuse("rope_theta", "it must be above 1")
    parameters.skip("type", "finetuned")
    for key in parameters.unread():
        parameters.refuse(key, "this kind of RoPE scaling would ignore it")

    stretched = int(original * settings["factor"]) if kind in ("linear", "yarn") else 0
    settings["rope_type"] = "linear" if kind == "default" else kind  # plain RoPE is linear scaling by 1
    frequencies = partial(_frequencies, settings, dims, positions)
    if kind == "dynamic":  # it changes nothing within the trained context, so a longer one must be asked for
        return RotaryEmbedding(
            frequencies, positions, int(positions * max(settings["factor"], 1)), long_above=positions
        )
    longest = max(positions, stretched)
    return RotaryEmbedding(frequencies, longest, longest, long_above=original if kind == "longrope" else None)


def _frequencies(settings: dict[str, Any], dims: int, positions: int, context: int) -> tuple[Tensor, float]:
    from transformers import ROPE_INIT_FUNCTIONS, PreTrainedConfig

    one_head = PreTrainedConfig(
        hidden_size=dims, num_attention_heads=1, head_dim=dims, max_position_embeddings=positions
    )
    one_head.rope_parameters = dict(settings)
    with _InFloat64():
        frequencies, gain = ROPE_INIT_FUNCTIONS[settings["rope_type"]](one_head, "cpu", seq_len=context)
    return frequencies, gain


class _InFloat64(TorchFunctionMode):
    """Makes fp32 code compute in fp64. torch's fp32 powers differ in the last bit from one processor to another."""

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        widened = {name: torch.float64 if value is torch.float32 else value for name, value in (kwargs or {}).items()}
        return args[0].double() if func is Tensor.float else func(*args, **widened)
