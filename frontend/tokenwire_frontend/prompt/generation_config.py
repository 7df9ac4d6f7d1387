"""The sampling defaults of a server: the model's generation_config.json, as the flags replace or override it."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from tokenwire._common.notes import misspelling_of
from tokenwire.errors import SetupError
from tokenwire_frontend.prompt.options import PromptOptions

# Field: (default, test, the test in words). Every test fails on NaN.
NUMBERS: dict[str, tuple[float, Callable[[float], bool], str]] = {
    "temperature": (1, lambda x: 0 <= x < math.inf, "0 or more"),
    "top_p": (1, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "top_k": (0, lambda x: -1 <= x < 1 << 31 and x == int(x), "1 or more, or 0 or -1 to keep all tokens"),
    "min_p": (0, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (1, lambda x: 0 < x < math.inf, "above 0"),
    "presence_penalty": (0, lambda x: -2 <= x <= 2, "from -2 to 2"),
    "frequency_penalty": (0, lambda x: -2 <= x <= 2, "from -2 to 2"),
}
_TESTS = {name: (test, allowed) for name, (_, test, allowed) in NUMBERS.items()}
_TESTS["max_new_tokens"] = (lambda x: 1 <= x < 1 << 31 and x == int(x), "a whole number of at least 1")
_OVERRIDE = "--override-generation-config"


class GenerationDefaults:
    def __init__(self, model_config: Mapping[str, Any], options: PromptOptions) -> None:
        self.warnings: list[str] = []
        from_model = self._read(model_config, "generation_config.json") if options.generation_config == "auto" else {}
        from_flags = self._read_folder(options.generation_config) | self._read_override(options)
        self.values = from_model | from_flags
        self.max_tokens = int(from_flags.get("max_new_tokens", 0))
        """The most tokens in any reply, or 0. As in vLLM, max_new_tokens is such a limit only where a flag gives it."""

    def _read_folder(self, choice: str) -> dict[str, float]:
        if choice in ("auto", "vllm"):
            return {}
        path = Path(choice) if Path(choice).is_file() else Path(choice, "generation_config.json")
        try:
            return self._read(msgspec.json.decode(path.read_bytes(), type=dict[str, Any]), str(path))
        except (OSError, msgspec.DecodeError) as error:
            raise SetupError(f"--generation-config must be auto, vllm or a folder, but {path} gave: {error}") from None

    def _read_override(self, options: PromptOptions) -> dict[str, float]:
        override = options.override_generation_config or {}
        for name, value in override.items():
            if name in _TESTS and value is not None and not _is_valid(name, value):
                raise SetupError(f"{_OVERRIDE}: {name} must be {_TESTS[name][1]}, not {value!r}")
            if name not in (*_TESTS, "do_sample"):
                if meant := misspelling_of(name, _TESTS):
                    raise SetupError(f"{_OVERRIDE} has {name}: did you mean {meant}?")
                self.warnings.append(f"{_OVERRIDE} has {name}, which is not used. It can set {', '.join(_TESTS)}")
        return self._read(override, _OVERRIDE)

    def _read(self, config: Mapping[str, Any], source: str) -> dict[str, float]:
        values: dict[str, float] = {}
        for name in _TESTS:
            if _is_valid(name, value := config.get(name)):
                values[name] = int(config[name]) if name in ("top_k", "max_new_tokens") else config[name]
            elif value is not None:
                self.warnings.append(f"{source} has {name}={value!r}, which is not valid and is not used")
        if config.get("do_sample") is False:
            values["temperature"] = 0
        return values


def _is_valid(name: str, value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and _TESTS[name][0](value)
