"""What GGUF calls each of a model's tensors. The gguf package has the names, after the converter's own renaming."""

import re
from collections.abc import Iterator

import gguf

from tokenwire_backend.weights.specs import without_prefix

# These are newer than the oldest gguf package that is allowed.
_NAMED_LIKE = {"deepseek32": "glm-dsa", "deepseek4": "glm-dsa"}
_DEEPSEEK4 = {
    r"^embed\.": "token_embd.",
    r"^head\.": "output.",
    r"^norm\.": "output_norm.",
    r"^hc_head\.": "output_hc.",
    r"^layers\.": "blk.",
    r"(hc\w*)\.weight$": r"\1_fn.weight",
    r"\.(base|scale)s?$": r"_\1.weight",
    r"attn\.indexer\.wq_b": "indexer.attn_q_b",
    r"attn\.indexer\.weights_proj": "indexer.proj",
    r"(?:attn\.)?(attn|indexer)\.compressor\.w?": r"\1_compressor_",
    r"_ape$": "_ape.weight",
    r"attn\.attn_sink$": "attn_sinks.weight",
    r"attn\.(q|kv)_norm": r"attn_\1_a_norm",
    r"attn\.wo_": "attn_output_",
    r"attn\.w": "attn_",
    r"ffn\.gate\.weight": "ffn_gate_inp.weight",
    r"ffn\.gate\.bias": "exp_probs_b.bias",
    r"ffn\.gate\.tid2eid": "ffn_gate_tid2eid.weight",
    r"ffn\.shared_experts\.w1": "ffn_gate_shexp",
    r"ffn\.shared_experts\.w2": "ffn_down_shexp",
    r"ffn\.shared_experts\.w3": "ffn_up_shexp",
}
"""From DeepSeek's names, in this order."""
# A classifier's hidden layer and its output layer.
_HEADS = {"pooler.dense": "cls", "classifier": "cls.output", "score": "cls.output"}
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
        self._renames = _DEEPSEEK4 if architecture == "deepseek4" else {}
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
        if module in _HEADS:
            return f"{_HEADS[module]}.{suffix}"
        if self._renames:
            for pattern, replacement in self._renames.items():
                name = re.sub(pattern, replacement, name)
            return name
        spellings = (self._modules.get_name(prefix + module) for prefix in ("model.", "transformer.", "backbone.", ""))
        return f"{next(filter(None, spellings), module)}.{suffix}"

    def model_names(self) -> Iterator[tuple[str, str]]:
        """Each stored module, with each name that a model may have for it."""
        return ((stored, without_prefix(name)) for name, (_, stored) in self._modules.mapping.items())
