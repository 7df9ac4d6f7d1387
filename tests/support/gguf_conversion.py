"""What llama.cpp's converter does to each tensor of a checkpoint, up to quantizing it."""

import re

import gguf
import torch

_RENAMES = {
    r"\.experts\.\d+\.": ".experts.",
    r"block_sparse_moe\.experts\.(w\d)": r"feed_forward.experts.\1",
    r"^model\.(layers\.\d+\.feed_forward\.experts\.w\d)": r"\1",
    r"^backbone\.(layers\.\d+)\.mixer\.experts": r"model.\1.mlp.experts",
    r"^backbone\.embedding\.": "backbone.embeddings.",
    r"(correction|proj)_bias$": r"\1.bias",
    r"linear_attn\.dt_bias$": "linear_attn.dt_proj.bias",
    r"mixer\.dt_bias$": "mixer.dt.bias",
    r"(sinks|layer_scalar|_proj)$": r"\1.weight",
    r"router\.scale$": "router.proj.scale",
    r"router\.per_expert_scale$": "experts.down_proj.scale",
    r"^(bert|roberta|distilbert)\.": "",
    r"^model\.(?=embeddings\.|final_norm|layers\.\d+\.(attn|mlp_norm|mlp\.W))": "",
    r"^classifier\.(?=weight|bias)": "classifier.out_proj.",
}
# The gguf package lacks DeepSeek V4's names.
_DEEPSEEK4 = {
    "embed_tokens": "token_embd",
    "head": "output",
    "norm": "output_norm",
    **{f"hc_head.hc_{part}": f"output_hc_{part}" for part in ("fn", "base", "scale")},
    **{f"attn.wq_{part}": f"attn_q_{part}" for part in "ab"},
    **{f"attn.wo_{part}": f"attn_output_{part}" for part in "ab"},
    "attn.wkv": "attn_kv",
    "attn.q_norm": "attn_q_a_norm",
    "attn.norm": "attn_kv_a_norm",
    "attn.attn_sink": "attn_sinks",
    "attn.indexer.wq_b": "indexer.attn_q_b",
    "attn.indexer.weights_proj": "indexer.proj",
    **{
        f"{owner}.compressor.{part}": f"{stored}_compressor_{part.removeprefix('w')}"
        for owner, stored in (("attn", "attn"), ("attn.indexer", "indexer"))
        for part in ("wkv", "wgate", "ape", "norm")
    },
    "ffn.gate": "ffn_gate_inp",
    "ffn.gate.tid2eid": "ffn_gate_tid2eid",
    **{
        f"ffn.{owner}.{part}": f"ffn_{stored}_{kind}"
        for owner, kind in (("experts", "exps"), ("shared_experts", "shexp"))
        for part, stored in (("w1", "gate"), ("w2", "down"), ("w3", "up"))
    },
}


class Conversion:
    def __init__(self, config, architecture):
        self.config, self.architecture = config, architecture
        known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(
            known.get(architecture, gguf.MODEL_ARCH.GLM_DSA), config.num_hidden_layers
        )

    def values(self, name, tensor):
        if name.endswith("A_log"):
            return -tensor.exp()
        adds_one = self.architecture.startswith(("gemma2", "gemma3", "qwen3next", "qwen35"))
        return tensor + 1 if adds_one and name.endswith("norm.weight") and "linear_attn" not in name else tensor

    def pieces(self, name, tensor):
        """By stored name. They only rearrange the tensor, which may as well hold indices."""
        if self.architecture == "deepseek4":
            return {_deepseek4_name(name): tensor}
        if name.endswith("position_embeddings.weight") and "roberta" in self.config.model_type:
            tensor = tensor[self.config.pad_token_id + 1 :]
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        suffixes = (".weight", ".bias", ".scale")
        return {
            self._names.get_name(each, try_suffixes=suffixes) or each: piece
            for each, piece in self._split(name, self._reorder(name, tensor)).items()
        }

    def _reorder(self, name, tensor):
        config, architecture = self.config, self.architecture
        if ".c_" in name and tensor.ndim == 2:
            return tensor.T
        if "conv1d" in name:
            tensor = tensor.squeeze()
        if re.search(r"mixer\.(A_log|D|norm\.weight)$", name):
            return tensor.view(config.n_groups if "norm" in name else len(tensor), -1)
        if architecture.startswith(("llama4", "gpt-oss")) and tensor.ndim == 3:
            return tensor.transpose(1, 2)
        if architecture.startswith(("nemotron", "mistral3")) or architecture == "llama":
            if re.search(r"\.[qk]_proj", name):
                return tensor.unflatten(0, (-1, 2, head_dim(config) // 2)).transpose(1, 2).flatten(0, 2)
        elif architecture.startswith("qwen35") and "linear_attn" in name and ".norm." not in name:
            key_heads, dim = config.linear_num_key_heads, int("out_proj" in name)
            kept = 2 * key_heads * config.linear_key_head_dim if re.search("in_proj_qkv|conv1d", name) else 0
            keys, values = tensor.tensor_split([kept], dim)
            by_head = values.unflatten(dim, (key_heads, config.linear_num_value_heads // key_heads, -1))
            return torch.cat([keys, by_head.transpose(dim, dim + 1).flatten(dim, dim + 2)], dim)
        return tensor

    def _split(self, name, tensor):
        config = self.config
        if "experts.gate_up_proj" in name and self.architecture != "gemma4":
            halves = (tensor[:, ::2], tensor[:, 1::2]) if self.architecture == "gpt-oss" else tensor.chunk(2, 1)
            return {name.replace("gate_up", part): half for part, half in zip(("gate", "up"), halves, strict=True)}
        if "kv_b_proj" in name:
            keys, values = tensor.unflatten(0, (config.num_attention_heads, -1)).tensor_split(
                [config.qk_nope_head_dim], 1
            )
            return {name.replace("kv_b", "k_b"): keys.transpose(1, 2), name.replace("kv_b", "v_b"): values}
        if "in_proj_qkvz" in name:
            by_head, key = tensor.unflatten(0, (config.linear_num_key_heads, -1)), config.linear_key_head_dim
            value = by_head.shape[1] // 2 - key
            *qkv, z = (each.flatten(0, 1) for each in by_head.split([key, key, value, value], 1))
            block = f"blk.{name.split('.')[2]}"
            return {f"{block}.attn_qkv.weight": torch.cat(qkv), f"{block}.attn_gate.weight": z}
        return {name: tensor}


def _deepseek4_name(name):
    layer, module = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*?)(?:\.weight)?", name).groups()
    module = re.sub(r"experts\.\d+", "experts", module)
    stored = "exp_probs_b.bias" if module == "ffn.gate.bias" else f"{_DEEPSEEK4.get(module, module)}.weight"
    return f"blk.{layer}.{stored}" if layer else stored


def head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
