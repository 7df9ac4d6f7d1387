"""What happens to the fields of OpenAI, vLLM, llama.cpp and common proxies that are not fields of ours."""

from tokenwire._common.json_reader import Alias, FieldRule, Harmless, LeftOut, Refused

_NO_SAMPLER = "this server has no such sampler"
_NO_OUTPUT = "this server does not return that"


def _all(rule: FieldRule, names: str) -> dict[str, FieldRule]:
    return dict.fromkeys(names.split(), rule)


ON_EVERY_ROUTE: dict[str, FieldRule] = {
    # Labels for the caller's own records, and hints for speed.
    **_all(Harmless(), "user metadata safety_identifier service_tier session_id"),
    **_all(Harmless(), "prompt_cache_key prompt_cache_retention prompt_cache_options prediction"),
    "store": LeftOut("this server stores nothing"),
    "extra_body": LeftOut("it is an argument of the openai package, so put its keys at the top of the body"),
    **_all(
        LeftOut("only the server's flags say how images are read"),
        "mm_processor_kwargs media_io_kwargs mm_payload return_mm_kwargs",
    ),
}

ON_GENERATION: dict[str, FieldRule] = {
    **ON_EVERY_ROUTE,
    # Other servers' names for our fields.
    **_all(Alias("max_tokens"), "n_predict num_predict max_new_tokens max_output_tokens"),
    "min_new_tokens": Alias("min_tokens"),
    "n_cmpl": Alias("n"),
    "random_seed": Alias("seed"),
    "repeat_penalty": Alias("repetition_penalty"),
    "stop_sequences": Alias("stop"),
    "return_tokens": Alias("return_token_ids"),
    "json_schema": Alias("guided_json"),
    "regex": Alias("guided_regex"),
    "ebnf": Alias("guided_grammar"),
    # vLLM.
    "early_stopping": LeftOut("a beam search ends once no running beam scores above the finished ones"),
    "prompt_embeds": Refused("is not supported: this server reads only text, images and token ids"),
    "watermarking": Refused("is not supported: this server does not watermark text"),
    "structural_tag": Refused("is not supported: use tools, or structured_outputs.grammar"),
    "spaces_between_special_tokens": Harmless(),  # only tokenizers written in Python ever added such spaces
    "guided_decoding_backend": LeftOut("this server has one grammar engine", off=("auto", "guidance", "")),
    "guided_whitespace_pattern": LeftOut("the whitespace in JSON cannot be chosen"),
    "thinking_token_budget": LeftOut("only max_tokens limits the reasoning", off=(-1,)),
    "repetition_detection": LeftOut("this server does not end a reply for repeating itself"),
    "stream_interval": LeftOut("tokens are sent as soon as the client can read them", off=(1,)),
    "vllm_xargs": LeftOut("give a processor's arguments in logits_processors"),
    "ec_transfer_params": LeftOut("each server encodes its own images"),
    **_all(LeftOut(_NO_OUTPUT), "return_weight_versions return_token_offsets routed_experts_prompt_start"),
    # llama.cpp, and the front ends that were written for it.
    **_all(LeftOut(_NO_SAMPLER), "mirostat mirostat_mode dynatemp_range dry_multiplier xtc_probability top_a"),
    **_all(LeftOut(_NO_SAMPLER), "samplers min_keep n_indent smoothing_factor no_repeat_ngram_size"),
    **_all(LeftOut(_NO_SAMPLER, off=(1,)), "typical_p typ_p tfs_z tfs"),
    "top_n_sigma": LeftOut(_NO_SAMPLER, off=(0, -1)),
    # These tune a sampler above, and do nothing while it is off.
    **_all(Harmless(), "mirostat_tau mirostat_eta dynatemp_exponent xtc_threshold"),
    **_all(Harmless(), "dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers"),
    "repeat_last_n": LeftOut("repetition_penalty covers the whole prompt and reply", off=(-1,)),
    "t_max_predict_ms": LeftOut("close the connection to stop a reply", off=(0, -1)),
    "n_keep": LeftOut("the context is never shifted", off=(0, -1)),
    **_all(Harmless(), "cache_prompt id_slot n_cache_reuse sse_ping_interval"),
    **_all(LeftOut(_NO_OUTPUT), "timings_per_token return_progress post_sampling_probs response_fields"),
    "n_probs": LeftOut("ask for logprobs"),
    "lora": Refused("is not supported: name an adapter in model"),
}

ON_CHAT: dict[str, FieldRule] = {
    **ON_GENERATION,
    # Front ends and proxies send these, and they would otherwise pass for misspellings.
    **_all(LeftOut("it is meant for another server"), "mode models tool_ids"),
    "audio": Refused("is not supported: replies are text"),
    "modalities": Refused("is not supported: replies are text", off=(["text"], [])),
    "web_search_options": Refused("is not supported: give the model a search tool in tools", off=()),
    "moderation": Refused("is not supported: this server does not moderate text"),
    "verbosity": LeftOut("ask for the length that you want in a message", off=("medium",)),
    "reasoning_format": LeftOut("reasoning comes in reasoning_content", off=("auto", "deepseek", "parsed")),
    "parse_tool_calls": LeftOut("calls always come in tool_calls", off=(True,)),
}

# Blocks are found by their hashes, so nothing else needs to name them.
ON_KV_TRANSFER = _all(Harmless(), "remote_engine_id remote_request_id remote_block_ids transfer_id tp_size")

ON_COMPLETION: dict[str, FieldRule] = {
    **ON_GENERATION,
    "suffix": Refused("is not supported: write the model's own fill-in-the-middle tokens in prompt"),
    "tools": Refused("needs messages: use /v1/chat/completions"),
}

ON_EMBEDDINGS: dict[str, FieldRule] = {
    **ON_EVERY_ROUTE,
    "content": Alias("input"),
    "embed_dtype": Refused("is not supported: vectors are float32", off=("float32",)),
    "endianness": Refused("is not supported: base64 vectors are little-endian", off=("native", "little")),
    "use_activation": Alias("normalize"),
    "input_type": Alias("prompt_name"),
    "embd_normalize": Refused("is not supported: the checkpoint says how to pool", off=(2,)),
    "padding": Refused("is not supported: inputs are never padded", off=("do_not_pad", False)),
}
