"""Finds a model on disk or on the hub, and reads its text files. No code from a checkpoint is ever run."""

import json
from pathlib import Path
from typing import Any

from tokenwire.errors import SetupError
from tokenwire.model_files import ModelFiles

# Folders such as onnx/ and original/ hold other copies of the weights, so each wanted one is named.
_FOLDERS = ("", "additional_chat_templates", "1_Pooling")
_SMALL_FILES = (".json", ".jinja", ".model", ".tiktoken", "merges.txt", "vocab.txt")


def locate(model: str, revision: str | None = None, *, weights: bool = False) -> Path:
    """The model's folder. For a hub name, downloads its small files and, if asked, its safetensors."""
    if not model:
        raise SetupError("no model was given: name a folder, or a hub model such as ORG/NAME")
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise SetupError(f"--revision is for hub models, and {model} is a folder")
        return path
    if path.exists():
        raise SetupError(f"{model} is a file: name the folder that holds config.json and the .safetensors files")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise SetupError(f"there is no folder {model}")
    return _download(model, revision, weights)


def read_json(path: Path) -> dict[str, Any]:
    """A checkpoint's JSON file, or {} if there is none."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def read_model_files(folder: Path) -> ModelFiles:
    """Lets transformers load the tokenizer, whatever its format, and keeps what it built."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        pipeline = tokenizer.backend_tokenizer
    except Exception as error:
        reason = " ".join(str(error).split())
        raise SetupError(f"cannot load a tokenizer from {folder}, which needs tokenizer.json: {reason}") from None
    if pipeline.get_vocab_size() <= len(tokenizer.added_tokens_decoder):
        raise SetupError(f"{folder} has no tokenizer: copy tokenizer.json and tokenizer_config.json into it")
    pipeline.no_truncation()
    pipeline.no_padding()

    config, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
    eos: set[int] = set()
    for value in (config.get("eos_token_id"), generation.get("eos_token_id"), tokenizer.eos_token_id):
        eos.update(each for each in (value if isinstance(value, list) else [value]) if isinstance(each, int))
    templates = tokenizer.chat_template or {}
    return ModelFiles(
        tokenizer_json=pipeline.to_str(),
        special_tokens=dict(tokenizer.special_tokens_map),
        chat_templates={"default": templates} if isinstance(templates, str) else dict(templates),
        chat_template_source="chat_template.jinja"
        if (folder / "chat_template.jinja").exists()
        else "tokenizer_config.json",
        eos_token_ids=sorted(eos),
        generation_config=generation,
    )


def _download(model: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download

    def fetch(patterns: list[str]) -> Path:
        wanted = [f"{folder}/{pattern}".lstrip("/") for folder in _FOLDERS for pattern in patterns]
        try:
            return Path(snapshot_download(model, revision=revision, allow_patterns=wanted, ignore_patterns=skipped))
        except errors.GatedRepoError:
            raise SetupError(f"{model} is gated: accept its terms on the hub and set HF_TOKEN") from None
        except errors.RevisionNotFoundError:
            raise SetupError(f"{model} has no revision {revision!r}: check --revision") from None
        except Exception as error:
            reason = str(error).strip().split("\n")[0]
            raise SetupError(
                f"{model} is not a folder, and could not be fetched from the hub. "
                f"Check the name, and HF_TOKEN if it is private ({reason})"
            ) from None

    skipped = ["onnx/*", "original/*", "runs/*", "coreml/*", "openvino/*"]
    folder = fetch([f"*{ending}" for ending in _SMALL_FILES])
    if weights:
        shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
        folder = fetch(sorted(shards) or ["model.safetensors", "adapter_model.safetensors"])
    return folder
