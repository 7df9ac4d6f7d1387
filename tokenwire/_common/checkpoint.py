"""Finds a model on disk or on the hub, and reads its text files. No code from a checkpoint is ever run."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tokenwire._common.model_files import ModelFiles
from tokenwire.errors import SetupError

_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")
_OTHER_FORMATS = ("onnx/*", "original/*", "runs/*", "coreml/*", "openvino/*", "checkpoint-*/*")
_TOKENIZER_FILES = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.json", "vocab.txt", "tekken.json")
_SINGLE_WEIGHTS = ("model.safetensors", "adapter_model.safetensors")
_EXIT_SETUP_ERROR = 3  # of the child that loads the tokenizer

# huggingface_hub reads this variable on import.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def locate(model: str, revision: str | None = None, *, weights: bool = False) -> Path:
    """The model's folder. For a hub name, downloads its small files and, if asked, its safetensors.

    Where the hub cannot be reached, or HF_HUB_OFFLINE is set, a cached copy is used.
    """
    if not model:
        raise SetupError("no model was given: name a folder, or a hub model such as ORG/NAME")
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        if revision is not None:
            raise SetupError(f"--revision is for hub models, and {model} is a folder")
        return path
    if os.path.exists(path):
        raise SetupError(f"{model} is a file: name the folder that holds config.json and the .safetensors files")
    if model.startswith((".", "/", "~")) or model.endswith("/") or model.count("/") > 1:
        raise SetupError(f"there is no folder {model}")

    folder = _download(model, revision, _SMALL_FILES, progress=False)
    if weights:
        index = read_json(folder / "model.safetensors.index.json").get("weight_map")
        shards = sorted(set(map(str, index.values()))) if isinstance(index, dict) else []
        cached = all if shards else any
        if not cached((folder / name).exists() for name in shards or _SINGLE_WEIGHTS):
            # The snapshot folder is named for its commit. Pinning that keeps the weights and the configs in step.
            folder = _download(model, folder.name, tuple(shards) or _SINGLE_WEIGHTS, progress=True)
    return folder


def read_json(path: Path) -> dict[str, Any]:
    """A checkpoint's JSON file, or {} if there is none."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def read_model_files(folder: Path) -> ModelFiles:
    """Loads the tokenizer, in any format, through transformers, with its chat templates and EOS ids."""
    if not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        raise SetupError(
            f"{folder} has no tokenizer: copy the model's tokenizer.json and tokenizer_config.json into it"
        )
    config, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
    read_json(folder / "tokenizer_config.json")  # so that invalid JSON gives an error that names the file
    if "torch" in sys.modules:
        return _read_with_transformers(folder, config, generation)

    # transformers imports torch if it is installed, which costs seconds and hundreds of megabytes. A command that
    # loads no weights avoids that by loading the tokenizer in a child process, where the import is blocked.
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, os.path.abspath(folder)],
        env={**os.environ, "TRANSFORMERS_VERBOSITY": "error", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if child.returncode == 0:
        return ModelFiles.from_bytes(child.stdout)
    reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit code {child.returncode}"
    raise SetupError(
        reason if child.returncode == _EXIT_SETUP_ERROR else f"cannot load the tokenizer in {folder}: {reason}"
    )


def _read_with_transformers(folder: Path, config: dict[str, Any], generation: dict[str, Any]) -> ModelFiles:
    from transformers import AutoTokenizer, PreTrainedConfig

    try:
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception:
            # transformers may have refused config.json, which the tokenizer does not need.
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, config=PreTrainedConfig())
        pipeline = tokenizer.backend_tokenizer
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise SetupError(
            f"cannot load the tokenizer in {folder}, which needs a valid tokenizer.json: {reason}"
        ) from None
    if pipeline.get_vocab_size() <= len(tokenizer.added_tokens_decoder):
        raise SetupError(f"the tokenizer in {folder} has no vocabulary: copy the model's tokenizer.json into it")
    pipeline.no_truncation()
    pipeline.no_padding()

    eos: set[int] = set()
    for value in (config.get("eos_token_id"), generation.get("eos_token_id"), tokenizer.eos_token_id):
        eos.update(each for each in (value if isinstance(value, list) else [value]) if type(each) is int)
    found = tokenizer.chat_template or {}
    templates = found if isinstance(found, dict) else {"default": found}
    if not all(isinstance(text, str) for text in templates.values()):
        raise SetupError(f"chat_template in {folder / 'tokenizer_config.json'} must be a string or a list of templates")
    in_files = (folder / "chat_template.jinja").exists() or any(folder.glob("additional_chat_templates/*.jinja"))
    return ModelFiles(
        tokenizer_json=pipeline.to_str(),
        special_tokens=dict(tokenizer.special_tokens_map),
        chat_templates=dict(templates),
        chat_template_source="chat_template.jinja" if in_files else "tokenizer_config.json",
        # Some configs keep an EOS id from another model, or -1, which no sampler can produce.
        eos_token_ids=sorted(id for id in eos if 0 <= id < 1 << 31 and pipeline.id_to_token(id) is not None),
        generation_config=generation,
    )


@functools.cache
def _download(model: str, revision: str | None, patterns: tuple[str, ...], *, progress: bool) -> Path:
    from huggingface_hub import constants, errors, snapshot_download
    from tqdm.auto import tqdm

    class SilentProgressBar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs["disable"] = True
            super().__init__(*args, **kwargs)

    try:
        folder = snapshot_download(
            model,
            revision=revision,
            allow_patterns=list(patterns),
            ignore_patterns=list(_OTHER_FORMATS),
            tqdm_class=None if progress else SilentProgressBar,
        )
    except errors.GatedRepoError:
        raise SetupError(f"{model} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise SetupError(f"{model} has no revision {revision!r}: check --revision") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(
            f"{model} is neither a folder nor a model on the hub: check the name, and set HF_TOKEN if it is private"
        ) from None
    except Exception as error:
        # A snapshot that transformers cached is incomplete, but it has every small file that is needed here.
        partial = getattr(error, "snapshot_path", None)
        if partial and not progress and Path(partial, "config.json").exists():
            return Path(partial)
        if constants.HF_HUB_OFFLINE:
            raise SetupError(f"{model} is not a folder and is not fully cached: unset HF_HUB_OFFLINE") from None
        reason = str(error).strip().split("\n")[0][:200]
        raise SetupError(
            f"{model} is not a folder, and could not be fetched from the hub: "
            f"check the name, the network and the disk, and set HF_TOKEN if it is private ({reason})"
        ) from None
    return Path(str(folder))


def _run_as_child(folder: Path) -> int:
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            files = read_model_files(folder)
    except SetupError as error:
        print(error, file=sys.stderr)
        return _EXIT_SETUP_ERROR
    sys.stdout.buffer.write(files.to_bytes())
    return 0


if __name__ == "__main__":
    sys.exit(_run_as_child(Path(sys.argv[1])))
