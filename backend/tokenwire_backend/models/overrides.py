"""Applies --hf-overrides to the contents of a config.json."""

from collections.abc import Mapping
from typing import Any

# Two spellings of one setting. Where the override has one, the file's other would otherwise win over it.
_OTHER_SPELLING = {"rope_parameters": "rope_scaling", "torch_dtype": "dtype", "dtype": "torch_dtype"}


def override_config(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A key replaces the file's, except that `text_config` is merged key by key."""
    if isinstance(values.get("text_config"), dict) and isinstance(nested := overrides.get("text_config", {}), dict):
        # Only the text model is served, so a setting that the outer config lacks is meant for it.
        inner = {key: value for key, value in overrides.items() if key not in values}
        overrides = {**overrides, "text_config": inner | nested}
    replaced = {_OTHER_SPELLING.get(key) for key in overrides}
    merged = {key: value for key, value in values.items() if key not in replaced}
    for key, value in overrides.items():
        is_sub_model = key == "text_config" and isinstance(value, dict) and isinstance(values.get(key), dict)
        merged[key] = override_config(values[key], value) if is_sub_model else value

    # Newer configs keep rope_theta in rope_parameters. Overriding either must not lose or hide the other.
    stored, rope = values.get("rope_parameters"), merged.get("rope_parameters") or {}
    if isinstance(stored, dict) and "rope_theta" in stored and isinstance(rope, dict):
        theta = {"rope_theta": overrides.get("rope_theta", stored["rope_theta"])}
        merged["rope_parameters"] = theta | rope if "rope_parameters" in overrides else rope | theta
    return merged
