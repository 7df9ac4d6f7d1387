"""transformers' rules for turning a checkpoint's tensors into a module's, applied to one tensor at a time."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from torch import Tensor

from tokenwire_backend.models.fallback.module import Unsupported, stored_tensors
from tokenwire_backend.weights.specs import unwrapped_name

_IN_EXPERT = re.compile(r"(experts\.\d+\.)(\w+)")
_EXPERT_PART = re.compile(r"experts\.\*\.(\w+)\.weight")


class NameConversion:
    """Experts that are stored apart stay apart, as gate_proj, up_proj and down_proj. So they may be quantized."""

    def __init__(self, module: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._module = module  # some rules read its shapes
        self._prefix = module.base_model_prefix
        self._modules = {name.rpartition(".")[0] for name in stored_tensors(module)}
        self._ignored = [*(module._keys_to_ignore_on_load_unexpected or ())]
        self._renamings, self._converters = [], []
        self._expert_parts: dict[str, str] = {}
        for rule in get_model_conversion_mapping(module):
            if not hasattr(rule, "operations"):
                self._renamings.append(rule)
            elif parts := _expert_parts(rule):
                self._expert_parts |= parts
            else:
                self._converters.append(rule)

    def rename(self, stored_name: str) -> str:
        name = unwrapped_name(stored_name)
        for rule in self._renamings:
            name = rule.rename_source_key(name)[0]
        name = _IN_EXPERT.sub(lambda part: part[1] + self._expert_parts.get(part[2], part[2]), name)
        # A checkpoint of the backbone alone lacks its prefix.
        return f"{self._prefix}.{name}" if f"{self._prefix}.{name}".rpartition(".")[0] in self._modules else name

    def is_ignored(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self._ignored)

    def find_converter(self, name: str) -> tuple[Any, str, str] | None:
        """The rule that reshapes this tensor, if any, with the pattern that matched and its first result's name."""
        if (part := _IN_EXPERT.search(name)) and part[2] in self._expert_parts.values():
            return None
        for rule in self._converters:
            target, pattern = rule.rename_source_key(name)
            if pattern is not None:
                return rule, pattern, target
        return None

    def convert(self, rule: Any, target: str, sources: Mapping[str, Sequence[Tensor]]) -> dict[str, Tensor]:
        """`sources` are by the pattern that they matched."""
        rule = deepcopy(rule)
        rule.collected_tensors.update({pattern: list(tensors) for pattern, tensors in sources.items()})
        results = rule.convert(target, model=self._module, config=self._module.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}

    def check_quantized(self) -> None:
        """Codes and their scales can be joined, but not split or reordered."""
        for rule in self._converters:
            is_vision = "vis" in (rule.scope_prefix or "")
            if not is_vision and _operations(rule) != ["Concatenate"]:
                raise Unsupported(f"it is quantized, and transformers reshapes {rule.source_patterns[0]} as it loads")


def _expert_parts(rule: Any) -> dict[str, str]:
    """For a rule that only stacks experts: from each part's name in the checkpoint to ours."""
    matches = [_EXPERT_PART.search(pattern) for pattern in rule.source_patterns]
    if not all(matches) or _operations(rule) not in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]):
        return {}
    target = rule.target_patterns[0].rpartition(".")[2]
    parts = ("gate_proj", "up_proj") if target == "gate_up_proj" else (target,)
    return dict(zip((match[1] for match in matches if match), parts, strict=True))


def _operations(rule: Any) -> list[str]:
    return [type(operation).__name__ for operation in rule.operations]
