"""Tiny random checkpoints that read images, and images to show them."""

import base64
import io

import numpy as np
import torch
from PIL import Image

from tests.support.tiny import _COMMON, FAMILIES, VOCAB_SIZE, randomize, tiny_tokenizer

_MARKERS = ["<open>", "<image>", "<close>", "<global-img>", "<fake_token_around_image>", "<end_of_utterance>"]
OPEN, IMAGE, CLOSE = range(VOCAB_SIZE, VOCAB_SIZE + 3)
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 4}
_QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
_QWEN_IDS = {"vision_start_token_id": OPEN, "image_token_id": IMAGE, "vision_end_token_id": CLOSE}


def _mrope(*sections, **settings):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **settings}
    }


# For each family: its text model's settings, and then its own.
VISION_FAMILIES = {
    "idefics3": (
        FAMILIES["llama"] | {"model_type": "llama"},
        {"vision_config": _SIGLIP, "image_token_id": IMAGE, "pad_token_id": 0},
    ),
    "gemma3": (
        FAMILIES["gemma3"] | {"sliding_window": 20},
        {
            "vision_config": _SIGLIP,
            "mm_tokens_per_image": 16,
            "boi_token_index": OPEN,
            "image_token_index": IMAGE,
            "eoi_token_index": CLOSE,
        },
    ),
    "qwen2_5_vl": (
        FAMILIES["llama"] | _mrope(2, 3, 3),
        {"vision_config": _QWEN | {"window_size": 16, "fullatt_block_indexes": [1]}, **_QWEN_IDS},
    ),
    "qwen3_vl": (
        FAMILIES["llama"] | {"head_dim": 16} | _mrope(4, 2, 2),
        {"vision_config": _QWEN | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}, **_QWEN_IDS},
    ),
    "qwen3_5": (
        FAMILIES["qwen3_5"] | _mrope(3, 3, 2, partial_rotary_factor=0.5),
        {"vision_config": _QWEN | {"num_position_embeddings": 16}, **_QWEN_IDS},
    ),
}


def tiny_vision_checkpoint(folder, family):
    """Returns transformers' model and image processor."""
    import transformers

    text, settings = VISION_FAMILIES[family]
    text = _COMMON | text | {"vocab_size": VOCAB_SIZE + len(_MARKERS)}
    config = transformers.AutoConfig.for_model(family, text_config=text, **settings)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)

    tiny_tokenizer(folder)
    names = {"boi_token": "<open>", "image_token": "<image>", "eoi_token": "<close>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=transformers.PreTrainedConfig())
    tokenizer.add_tokens(_MARKERS, special_tokens=True)
    placeholder = {"idefics3": "<image>", "gemma3": "<open>"}.get(family, "<open><image><close>")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        eos_token=tokenizer.eos_token,
        extra_special_tokens=names,
        chat_template=_TEMPLATE.replace("PLACEHOLDER", placeholder),
    ).save_pretrained(folder)

    if family == "idefics3":
        pixels = transformers.Idefics3ImageProcessorPil(
            do_image_splitting=False, max_image_size={"longest_edge": 32}, size={"longest_edge": 32}
        )
    elif family == "gemma3":
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    else:
        pixels = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    pixels.save_pretrained(folder)
    return model.requires_grad_(False), pixels


def oracle_logprobs(model, pixels, token_ids, images):
    """[tokens, vocabulary]"""
    family, ids = model.config.model_type, torch.tensor([token_ids])
    inputs = dict(pixels(images=images if family.startswith("qwen") else [images], return_tensors="pt"))
    inputs.pop("num_crops", None)
    if family != "idefics3":
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE).long()
    return model(input_ids=ids, **inputs).logits[0].log_softmax(-1)


def noise_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def file_of(image, format="PNG", **settings):
    image.save(buffer := io.BytesIO(), format, **settings)
    return buffer.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def showing(*parts):
    """A conversation of one message. A part is text, an image or a file's bytes."""
    files = [file_of(part) if isinstance(part, Image.Image) else part for part in parts]
    content = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image_url", "image_url": {"url": data_url(each)}}
        for each in files
    ]
    return [{"role": "user", "content": content}]
