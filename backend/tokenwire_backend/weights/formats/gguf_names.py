"""What GGUF calls each of a model's tensors. The gguf package has the names, after the converter's own renaming."""

import re
from collections.abc import Iterator

import gguf

from tokenwire_backend.weights.specs import without_prefix

_NAMED_LIKE = {"deepseek32": "glm-dsa"}  # newer than the oldest gguf package that is allowed
# Parameters that are no module's weight or bias, by the ends of their names.
_PARAMETERS = {
    "sinks": "attn_sinks.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
}
_PARAMETER = re.compile(rf"layers\.(\d+)\.(?:\w+\.)*({'|'.join(map(re.escape, _PARAMETERS))})")
_EXPERT = re.compile(r"layers\.(\d+)\.(?:\w+\.)?experts\.\d+\.(\w+?)(?:_proj)?")
_MIXTRAL_PARTS = {"w1": "gate", "w2": "down", "w3": "up"}


class GgufNames:
    def __init__(self, architecture: str, num_blocks: int) -> None:
        architecture = _NAMED_LIKE.get(architecture, architecture)
        [known] = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        self._modules = gguf.get_tensor_name_map(known, num_blocks)

    def stored_name(self, name: str) -> str:
        """An expert's is its whole stack."""
        if parameter := _PARAMETER.fullmatch(name):
            return f"blk.{parameter[1]}.{_PARAMETERS[parameter[2]]}"
        module, _, suffix = name.rpartition(".")
        if expert := _EXPERT.fullmatch(module):
            return f"blk.{expert[1]}.ffn_{_MIXTRAL_PARTS.get(expert[2], expert[2])}_exps.{suffix}"
        spellings = (self._modules.get_name(prefix + module) for prefix in ("model.", "transformer.", "backbone.", ""))
        return f"{next(filter(None, spellings), module)}.{suffix}"

    def model_names(self) -> Iterator[tuple[str, str]]:
        """Each stored module, with each name that a model may have for it."""
        return ((stored, without_prefix(name)) for name, (_, stored) in self._modules.mapping.items())
