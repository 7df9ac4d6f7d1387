"""Finds a model on disk or on the hub, and reads its text files. No code from a checkpoint is ever run."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenwire._common import hub
from tokenwire._common.gguf import config as gguf_config
from tokenwire._common.gguf import tokenizer as gguf_tokenizer
from tokenwire._common.gguf.finding import find_gguf, is_gguf
from tokenwire._common.gguf.header import read_header
from tokenwire._common.model_files import ModelFiles
from tokenwire._common.weight_names import choose_weight_files
from tokenwire.errors import SetupError

# Settings and tokenizers. Of nested folders, only named chat templates and sentence-transformers' modules are read.
_SMALL_FILE = re.compile(
    r"[^/]+\.(json|jinja|model|tiktoken)|merges\.txt|vocab\.txt|additional_chat_templates/[^/]+"
    r"|\d+_\w+/config\.json|\d+_Dense/model\.safetensors"
)
_TOKENIZER_FILES = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.json", "vocab.txt", "tekken.json")
_EXIT_SETUP_ERROR = 3  # of the child that loads the tokenizer


def locate(model: str, revision: str | None = None, *, weights: bool = False) -> Path:
    """The model's folder, or its GGUF file. For a hub name, downloads its small files and, if asked, its weights.

    Where the hub cannot be reached, or HF_HUB_OFFLINE is set, a cached copy is used.
    """
    if not model:
        raise SetupError("no model was given: name a folder, or a hub model such as ORG/NAME")
    if gguf_file := find_gguf(model, revision):
        return gguf_file
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        if revision is not None:
            raise SetupError(f"--revision is for hub models, and {model} is a folder")
        return path
    if os.path.exists(path):
        raise SetupError(
            f"{model} is a file, but not GGUF: name the folder that holds config.json and the .safetensors files"
        )
    if model.startswith((".", "/", "~")) or model.endswith("/") or model.count("/") > 1:
        raise SetupError(f"there is no folder {model}")

    folder = hub.download(model, revision, _small_files, progress=False)
    select = functools.partial(_weight_files, indexed_files(folder))
    if weights and not select(os.listdir(folder)):
        # The snapshot folder is named for its commit. Pinning that keeps the weights and the configs in step.
        folder = hub.download(model, folder.name, select, progress=True)
    return folder


def indexed_files(folder: Path, stem: str = "model") -> list[str]:
    """The files that the folder's safetensors index lists, if it has one."""
    weight_map = read_json(folder / f"{stem}.safetensors.index.json").get("weight_map")
    return sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []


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


def read_config_json(location: Path) -> dict[str, Any]:
    """A folder's config.json, or what a GGUF file's metadata amounts to."""
    return gguf_config.model_config(read_header(location)) if is_gguf(location) else read_json(location / "config.json")


def read_generation_config(location: Path) -> dict[str, Any]:
    if is_gguf(location):
        return gguf_config.generation_config(read_header(location))
    return read_json(location / "generation_config.json")


def has_tokenizer(location: Path) -> bool:
    return is_gguf(location) or any(any(location.glob(pattern)) for pattern in _TOKENIZER_FILES)


def read_model_files(folder: Path) -> ModelFiles:
    """Loads the tokenizer, in any format, through transformers, with its chat templates and EOS ids."""
    if is_gguf(folder):
        header = read_header(folder)
        return gguf_tokenizer.model_files(header, gguf_config.generation_config(header))
    if not has_tokenizer(folder):
        raise SetupError(
            f"{folder} has no tokenizer: copy the model's tokenizer.json and tokenizer_config.json into it, name a "
            "model that has them with --tokenizer, or serve token ids alone with --skip-tokenizer-init"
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
    source = "chat_template.jinja" if in_files else "tokenizer_config.json"
    of_processor = read_json(folder / "chat_template.json").get("chat_template")  # the one that knows images
    if not in_files and isinstance(of_processor, str) and of_processor != templates.get("default"):
        templates, source = {"default": of_processor}, "chat_template.json"
    return ModelFiles(
        tokenizer_json=pipeline.to_str(),
        special_tokens=dict(tokenizer.special_tokens_map),
        chat_templates=dict(templates),
        chat_template_source=source,
        # Some configs keep an EOS id from another model, or -1, which no sampler can produce.
        eos_token_ids=sorted(id for id in eos if 0 <= id < 1 << 31 and pipeline.id_to_token(id) is not None),
        generation_config=generation,
    )


def _small_files(names: Collection[str]) -> list[str]:
    return [name for name in names if _SMALL_FILE.fullmatch(name)]


def _weight_files(indexed: list[str], names: Collection[str]) -> list[str]:
    return choose_weight_files(names, "model", indexed) or choose_weight_files(names, "adapter_model")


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
