"""Tiny random checkpoints and adapters, made by transformers and peft, that can be served like real ones."""

import copy
import json
from pathlib import Path

import torch

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
WINDOW = 12

_MERGES = "Ġ t|h e|Ġ a|i n|r e|o n|Ġt he|e r|Ġ s|a t|Ġ w|Ġ o|e n|Ġ c|i t|i s|a n|o r|e s|Ġ b|e d|Ġ f|in g|Ġ p|o u"
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256 + len(_MERGES.split("|"))

_COMMON = {"vocab_size": VOCAB_SIZE, "bos_token_id": None, "pad_token_id": None, "eos_token_id": EOS}
_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_QWEN = _LLAMA | {"use_sliding_window": True, "sliding_window": WINDOW}
_GEMMA = _LLAMA | {"head_dim": 32, "sliding_window": WINDOW, "query_pre_attn_scalar": 24}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GROUPED = _EXPERTS | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16}
_LATENT = _LLAMA | _GROUPED | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "q_lora_rank": 48}
_LATENT |= {"kv_lora_rank": 32, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 32}
_SPARSE = _LATENT | {"index_topk": WINDOW, "index_n_heads": 24, "index_head_dim": 32}
_DELTA_NET = _LLAMA | {"head_dim": 32, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
_DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_DELTA_NET |= {"layer_types": ["linear_attention", "full_attention"]}
_TEXT_TYPES = ("gemma3", "gemma4", "llama4", "qwen3_5")  # their text models have a type of their own
# peft refuses Mamba's out_proj, and cannot wrap Llama 4's router or DeepSeek V4's grouped matrix.
_LORA_TARGETS = {
    "nemotron_h": r".*\.(in|[qkvo]|up|down|fc._latent)_proj",
    "llama4_text": r".*_proj",
    "deepseek_v4": r".*(q_[ab]|kv|o_b|gate|up|down|weights)_proj",
}
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": WINDOW},
    "qwen2": _QWEN | {"max_window_layers": 1},
    "qwen3": _QWEN | {"max_window_layers": 1, "head_dim": 32},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 8.0},
    "gemma3": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": _LLAMA | {"sliding_window": WINDOW, "original_max_position_embeddings": 512},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "mixtral": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48},
    "qwen3_moe": _LLAMA
    | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
    "ministral3": _LLAMA
    | {"head_dim": 16, "rope_parameters": _YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.4}},
    "minimax_m2": _LLAMA | {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": _LLAMA | _GROUPED | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    "deepseek_v2": _LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE | {"indexer_types": ["full", "shared"]},
    "deepseek_v4": {key: value for key, value in _LLAMA.items() if key != "intermediate_size"}
    | _EXPERTS
    | {"num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 48, "qk_rope_head_dim": 8}
    | {"o_groups": 4, "o_lora_rank": 24, "n_routed_experts": 6, "num_hash_layers": 1, "compress_ratios": [0, 128, 4]}
    | {"compress_rate_hca": 6, "sliding_window": 5, "index_topk": 3, "index_n_heads": 24, "index_head_dim": 16}
    | {"hc_mult": 3, "hc_sinkhorn_iters": 4},
    "qwen3_next": _DELTA_NET | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48},
    "qwen3_5": _DELTA_NET | {"layer_types": ["full_attention", "linear_attention"]},
    "nemotron_h": {key: value for key, value in _LLAMA.items() if key != "num_hidden_layers"}
    | _GROUPED
    | {
        "hybrid_override_pattern": "M*-ME",
        "head_dim": 16,
        "moe_latent_size": 48,
        "moe_shared_expert_intermediate_size": 40,
    }
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 4, "ssm_state_size": 16, "chunk_size": 8},
    "gpt_oss": _LLAMA | {"head_dim": 16, "sliding_window": WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4": _LLAMA
    | {"head_dim": 16, "global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
    | {
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
    },
    "gemma4_small": _LLAMA
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    | {"head_dim": 16, "global_head_dim": 32, "sliding_window": WINDOW, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB_SIZE},
    "llama4": _LLAMA
    | {"head_dim": 16, "no_rope_layer_interval": 2, "attention_chunk_size": WINDOW, "floor_scale": 8, "attn_scale": 0.5}
    | {"num_local_experts": 4, "interleave_moe_layer_step": 2, "intermediate_size": 48, "intermediate_size_mlp": 112},
}


def tiny_model(family="llama", seed=0, **config_overrides):
    """A transformers model in fp32. Pass `dtype="bfloat16"` for another type."""
    from transformers import AutoConfig, AutoModelForCausalLM

    kind = family.removesuffix("_small")
    kind += "_text" * (kind in _TEXT_TYPES)
    config = AutoConfig.for_model(kind, **copy.deepcopy(_COMMON | FAMILIES[family] | config_overrides))
    return randomize(AutoModelForCausalLM.from_config(config, attn_implementation="eager"), seed)


def randomize(model, seed=0):
    """Fresh weights are too small to tell a wrong model from a right one, and their norms and biases do nothing.

    These keep every layer's output near unit size, so the next token depends on the whole context.
    """
    generator = torch.Generator().manual_seed(seed)
    kind = model.config.model_type
    adds_one = kind.startswith(("gemma2", "gemma3", "qwen3_next", "qwen3_5"))  # to a norm's stored weight
    stores_in_out = ("c_attn", "c_proj", "c_fc", *(["experts"] if kind.startswith(("gpt_oss", "llama4")) else []))
    buffers = [each for each in model.named_buffers() if each[0].endswith(("correction_bias", "layer_scalar"))]
    with torch.no_grad():
        for name, parameter in [*model.named_parameters(), *buffers]:
            noise = torch.randn(parameter.shape, generator=generator)
            if name.endswith("bias"):
                parameter.copy_(0.2 * noise)
            elif name.endswith("A_log"):  # slow decays, so that a state remembers the whole prompt
                parameter.copy_(noise - 2.5)
            elif name.endswith(("model.norm.weight", "ln_f.weight", "norm_f.weight")):
                # Mixed signs, or a tied head would favour the token just seen.
                parameter.copy_((4 if kind.startswith("gemma") else 1) * noise - int(adds_one))
            elif parameter.ndim == 1:
                parameter.copy_(0.2 * noise + (0 if adds_one and "linear_attn" not in name else 1))
            elif any(table in name for table in ("embed_tokens", "embeddings", "wte", "wpe")):
                parameter.copy_(noise * (0.05 if kind.startswith("gemma") else 0.2))
            else:
                inputs = parameter.shape[-2 if any(part in name for part in stores_in_out) else -1]
                parameter.copy_(1.5 * noise * inputs**-0.5)
        for name, table in model.named_buffers():
            if name.endswith("tid2eid"):
                table.random_(model.config.n_routed_experts, generator=generator)
    return model.eval()


def tiny_checkpoint(folder, family="llama", seed=0, **config_overrides):
    """Saves a model of one of FAMILIES, with a byte-level tokenizer and a ChatML template. Returns the folder."""
    tiny_model(family, seed, **config_overrides).save_pretrained(folder)
    tiny_tokenizer(folder)
    return Path(folder)


def tiny_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    merges = [tuple(merge.split()) for merge in _MERGES.split("|")]
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=SPECIAL_TOKENS[EOS], chat_template=CHATML)
    wrapped.save_pretrained(folder)


def tiny_adapter(folder, base, seed=0, **lora_overrides):
    """Saves a PEFT adapter for the checkpoint in `base`, strong enough to change its tokens. Returns the folder.

    By default it has rank 4 and updates every matrix in the layers; keywords go to `peft.LoraConfig`.
    """
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    settings = {
        "r": 4,
        "lora_alpha": 8,
        "task_type": "CAUSAL_LM",
        "target_modules": _LORA_TARGETS.get(model.config.model_type, "all-linear"),
        "fan_in_fan_out": model.config.model_type == "gpt2",
    }
    model = get_peft_model(model, LoraConfig(**settings | lora_overrides))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.copy_(0.5 * torch.randn(parameter.shape, generator=generator) * parameter.shape[-1] ** -0.5)
            elif parameter.requires_grad:  # a bias or a whole module that is trained beside the LoRA factors
                parameter.add_(0.1 * torch.randn(parameter.shape, generator=generator))
    model.save_pretrained(folder)
    return Path(folder)


def tiny_adapter_by_expert(folder, base, parts, seed=0, experts=None, **settings):
    """Saves an adapter as peft did when each expert had its own modules, such as `parts`, which it no longer can.

    `base` stores its experts apart. Returns the folder.
    """
    from safetensors.torch import load_file, save_file

    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 3, "lora_alpha": 6, "target_modules": parts}
    config |= settings
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, weight in sorted(load_file(Path(base) / "model.safetensors").items()):
        module = name.removesuffix(".weight")
        *_, owner, part = ["", *module.split(".")]
        if part in parts and (experts is None or not owner.isdigit() or int(owner) in experts):
            for factor, shape in (("A", (config["r"], weight.shape[1])), ("B", (len(weight), config["r"]))):
                noise = torch.randn(shape, generator=generator)
                tensors[f"base_model.model.{module}.lora_{factor}.weight"] = 0.5 * noise * shape[1] ** -0.5
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file(tensors, Path(folder) / "adapter_model.safetensors")
    (Path(folder) / "adapter_config.json").write_text(json.dumps(config))
    return Path(folder)


def sentence_transformers_files(folder, pooling, later_modules=()):
    """Adds modules.json and the pooling config, as sentence-transformers saves them."""
    kinds = ["Transformer", "Pooling", *later_modules]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
