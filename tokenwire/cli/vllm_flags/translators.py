"""Turns the values of vLLM's flags and variables into those of our own options."""

import json
import math
import re
from typing import Any

from tokenwire._common.flags import read_json_object
from tokenwire._common.notes import misspelling_of
from tokenwire._common.service_options import DEFAULT_TRANSFER_PORT
from tokenwire.cli.vllm_flags.rules import Tell, Translator
from tokenwire.errors import SetupError
from tokenwire_frontend.prompt.limits import MAX_PROMPTS

_OTHER_LOADERS = ("hf", "pt", "npcache", "mistral", "runai_streamer", "fastsafetensors", "instanttensor")
_LOG_LEVELS = {"critical": "error", "fatal": "error", "warn": "warning", "trace": "debug", "notset": "debug"}
_NGRAM_METHODS = ("ngram", "ngram_gpu", "[ngram]")
_DRAFT_HEAD = re.compile(r"eagle|medusa|mtp|speculator|accelerator|dflash", re.IGNORECASE)
_TASKS = ("auto", "none", "generate", "pooling", "embed", "embedding")
_CLASSIFIER_TASKS = ("classify", "score")
_KV_ROLES = {
    "kv_producer": {"role": "prefill"},
    "kv_consumer": {"role": "decode"},
    "kv_both": {"kv_transfer_port": str(DEFAULT_TRANSFER_PORT)},
}
_DRAFT_KEYS = {"revision": "speculative_model_revision", "quantization": "speculative_model_quantization"}


def same_as(option: str) -> Translator:
    return lambda value, tell: {option: value}


def one_api_key(key: str, tell: Tell) -> dict[str, Any]:
    """Unlike TOKENWIRE_API_KEY, it is not split at spaces."""
    return {"api_key": [key]}


def cache_gibibytes(text: str, tell: Tell) -> dict[str, Any]:
    size = _number(text)
    return {"kv_cache_memory_bytes": str(int(size * 2**30))} if size else {}


def prompt_limit(text: str, tell: Tell) -> dict[str, Any]:
    if _number(text) <= MAX_PROMPTS:
        return {"max_prompts": text}
    tell(f"became {MAX_PROMPTS}, the most prompts that a request may have")
    return {}


def rope_scaling(text: str, tell: Tell) -> dict[str, Any]:
    return {"hf_overrides": json.dumps({"rope_scaling": read_json_object("its value", text)})}


def rope_theta(text: str, tell: Tell) -> dict[str, Any]:
    return {"hf_overrides": json.dumps({"rope_theta": _number(text)})}


def task(name: str, tell: Tell) -> dict[str, Any]:
    if name not in (*_TASKS, *_CLASSIFIER_TASKS):
        raise SetupError(f"the tasks here are generate, embed, classify and score, and not {name}")
    hint = "; a classifier's architecture ends in ForSequenceClassification, in config.json or in --hf-overrides"
    tell("is not needed: the checkpoint decides the tasks" + (hint if name in _CLASSIFIER_TASKS else ""))
    return {}


def media_limits(text: str, tell: Tell) -> dict[str, Any]:
    """Takes `image=2,video=0`, `{"image": 2}` or `{"image": {"count": 2}}`."""
    limits: dict[str, Any]
    if re.fullmatch(r"\s*\w+\s*=[^,=]*(,\s*\w+\s*=[^,=]*)*", text):
        limits = dict(pair.split("=") for pair in "".join(text.split()).split(","))
    else:
        limits = read_json_object("its value", text)
    count = limits.pop("image", None)
    if isinstance(count, dict):
        sizes, count = count, count.pop("count", None)
        if sizes:
            tell(f"does not need the image's {', '.join(sizes)}: no memory is set aside by an image's size")
    _tell_of_other_media(limits, tell)
    if count is not None and not re.fullmatch(r"[0-9]+", str(count)):
        raise SetupError(f"its count of images must be a whole number, 0 or more, not {count!r}")
    return {} if count is None else {"max_images": str(count)}


def media_io_kwargs(text: str, tell: Tell) -> dict[str, Any]:
    settings = read_json_object("its value", text)
    if settings.pop("image", None):
        raise SetupError("an image is always read as RGB, with anything transparent on white. Leave image out")
    _tell_of_other_media(settings, tell)
    return {}


def _tell_of_other_media(settings: dict[str, Any], tell: Tell) -> None:
    for kind in settings:
        if misspelling_of(kind, ["image"]):
            raise SetupError(f"it has {kind}: did you mean image?")
    if settings:
        tell(f"does not need {', '.join(settings)}: a request with any medium but images is refused")


def kv_transfer_config(text: str, tell: Tell) -> dict[str, Any]:
    config = read_json_object("its value", text)
    connector, role = str(config.get("kv_connector")), config.get("kv_role") or "kv_both"
    extra = config.get("kv_connector_extra_config")
    extra = extra if isinstance(extra, dict) else {}
    if connector == "MultiConnector" and isinstance(parts := extra.get("connectors"), list):
        return {name: value for part in parts for name, value in kv_transfer_config(json.dumps(part), tell).items()}
    if connector == "OffloadingConnector":
        return _offloading(extra, tell)
    if not isinstance(role, str) or role not in _KV_ROLES:
        raise SetupError(f"its kv_role must be one of {', '.join(_KV_ROLES)}")
    if role == "kv_both" and "Nixl" not in connector:
        tell("is left out, which changes only speed: blocks are kept by --kv-offloading-size and --kv-cache-dir")
        return {}
    tell("moves blocks over gRPC, or as --kv-transfer says, and pulls them only from the servers in --kv-peers")
    return dict(_KV_ROLES[role])


def _offloading(settings: dict[str, Any], tell: Tell) -> dict[str, Any]:
    options = {}
    if (size := settings.pop("cpu_bytes_to_use", None)) is not None:
        if not re.fullmatch(r"\d{1,20}(\.\d*)?", str(size)):
            raise SetupError("its cpu_bytes_to_use must be a number of bytes")
        options["kv_offloading_size"] = str(float(size) / 2**30)
    match settings.get("secondary_tiers"):
        case [{"type": "fs", "root_dir": str(folder)}, *others]:
            options["kv_cache_dir"] = folder
            del settings["secondary_tiers"]
            settings |= {"the later secondary_tiers": others} if others else {}
    if settings:
        tell(f"leaves out {', '.join(settings)}: see --kv-offloading-size and --kv-cache-dir")
    return options


def speculative_config(text: str, tell: Tell) -> dict[str, Any]:
    config = read_json_object("its value", text)
    model, method = config.pop("model", None), config.pop("method", None)
    if not method:  # vLLM, too, tells the method from the model's name
        method = "ngram" if not model or model in _NGRAM_METHODS else "head" if _is_head(model) else "draft_model"
    if method not in (*_NGRAM_METHODS, "draft_model"):
        tell("is left out, which changes only speed: the methods here are ngram and draft_model")
        return {}
    options = {}
    if (count := config.pop("num_speculative_tokens", None)) is not None:
        options["num_speculative_tokens"] = str(count)
    if method == "draft_model":
        if not model:
            raise SetupError("the method draft_model needs a model")
        options["speculative_model"] = str(model)
        options |= {option: str(value) for key, option in _DRAFT_KEYS.items() if (value := config.pop(key, None))}
    elif not options:
        raise SetupError("it needs num_speculative_tokens")
    if config:
        tell(f"does not need {', '.join(config)}: drafting adapts to each sequence and to the load")
    return options


def spec_model(name: str, tell: Tell) -> dict[str, Any]:
    return {"speculative_model": draft_model_name(name, tell)}


def draft_model_name(name: str, tell: Tell) -> str:
    if _is_head(name):
        tell("is left out, which changes only speed: it names a head, and only a whole model can draft here")
    return "" if name in _NGRAM_METHODS or _is_head(name) else name


def _is_head(model: object) -> bool:
    return bool(_DRAFT_HEAD.search(str(model).rstrip("/").rpartition("/")[2]))


def structured_outputs_config(text: str, tell: Tell) -> dict[str, Any]:
    config = {key: value for key, value in read_json_object("its value", text).items() if value}
    parser = config.pop("reasoning_parser", None)
    unneeded = [key for key in ("backend", "disable_fallback") if config.pop(key, None)]
    if config:
        raise SetupError(f"{', '.join(config)} would change replies, and cannot be set here. Leave that out")
    if unneeded:
        tell(f"does not need {', '.join(unneeded)}: llguidance enforces every grammar")
    return {"reasoning_parser": str(parser)} if parser else {}


def logging_config(text: str, tell: Tell) -> dict[str, Any]:
    config, options = read_json_object("its value", text), {}
    if level := config.pop("log_level", None):
        options["log_level"] = log_level(str(level), tell)
    if formatter := config.pop("formatter", None):
        options["log_format"] = str(formatter)
    if config:
        tell(f"does not need {', '.join(config)}: logs go to stderr")
    return options


def logging_level(level: str, tell: Tell) -> dict[str, Any]:
    return {"log_level": log_level(level, tell)}


def log_level(level: str, tell: Tell) -> str:
    return _LOG_LEVELS.get(level.lower(), level)


def load_format(name: str, tell: Tell) -> str:
    if name.lower() in _OTHER_LOADERS:
        tell(f"{name} is read as auto: the weights come from the model's Hugging Face files")
    return "auto" if name.lower() in (*_OTHER_LOADERS, "safetensors", "gguf") else name


def model_impl(name: str, tell: Tell) -> str:
    return "native" if name.lower() == "vllm" else name.lower()


def cache_dtype(name: str, tell: Tell) -> str:
    if name == "fp8_e5m2":
        tell("fp8_e5m2 is read as fp8: the cache is as small, and uses e4m3")
        return "fp8"
    if name in ("float16", "bfloat16"):
        tell(f"{name} is read as auto: the cache has the type of --dtype")
        return "auto"
    return name


def lora_modules(entries: list[str], tell: Tell) -> list[str]:
    """Each entry is NAME=PATH, a JSON object, or a JSON list of either."""
    modules = []
    for entry in _flattened(entries):
        if isinstance(entry, str):
            modules.append(entry)
            continue
        if not isinstance(entry, dict) or not {"name", "path"} <= entry.keys() or "=" in str(entry["name"]):
            raise SetupError('an adapter is NAME=PATH or {"name": NAME, "path": PATH}, with no "=" in NAME')
        modules.append(f"{entry.pop('name')}={entry.pop('path')}")
        if entry:
            tell(f"does not need {', '.join(entry)}: an adapter is checked against the served model")
    return modules


def json_list(entries: list[str], tell: Tell) -> list[str]:
    return [str(entry) for entry in _flattened(entries)]


def _flattened(entries: list[str]) -> list[Any]:
    values: list[Any] = []
    for entry in filter(None, entries):
        try:
            value = json.loads(entry) if entry.lstrip().startswith(("[", "{")) else entry
        except (ValueError, RecursionError) as error:
            raise SetupError(f"its value is not valid JSON ({error}): in a shell, put it in single quotes") from None
        values += value if isinstance(value, list) else [value]
    return values


def _number(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise SetupError(f"its value must be a number, not {text!r}")
