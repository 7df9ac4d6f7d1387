"""Which modules an adapter's config targets. peft applies a saved update only to those, so the same holds here."""

import re

from tokenwire_backend.weights.json_config import JsonConfig

TARGET_KEYS = ("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern")


def is_targeted(config: JsonConfig, module: str) -> bool:
    """`module` is a full name in transformers, such as `model.layers.0.mlp.up_proj`."""
    if is_target_parameter(config, f"{module}.weight"):
        return True
    if _matches(config, "exclude_modules", module):
        return False
    targets = config.get("target_modules")
    if targets is None or str(targets).lower() == "all-linear":
        return True  # peft chose the modules itself, and saved those
    if not _matches(config, "target_modules", module):
        return False
    return isinstance(targets, str) or module in targets or _is_in_chosen_layer(config, module)


def is_target_parameter(config: JsonConfig, parameter: str) -> bool:
    return _matches(config, "target_parameters", parameter)


def _matches(config: JsonConfig, key: str, name: str) -> bool:
    """The setting is a regular expression for the whole name, or a list of endings."""
    if not isinstance(pattern := config.get(key), str):
        return any(f".{name}".endswith(f".{ending}") for ending in config.items(key))
    try:
        return re.fullmatch(pattern, name) is not None
    except re.error as error:
        config.refuse(key, f"that is no regular expression ({error})")


def _is_in_chosen_layer(config: JsonConfig, module: str) -> bool:
    layers = config.get("layers_to_transform", [])
    if layers == []:
        return True
    index = re.search(r"\.(\d+)\.", module)  # every model here has one list of layers, whatever `layers_pattern` says
    return index is not None and int(index[1]) in (layers if isinstance(layers, list) else [layers])
