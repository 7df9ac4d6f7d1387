"""The tokenizer, templates and generation defaults that the flags choose. This module imports no torch."""

import dataclasses
import logging
from pathlib import Path

from tokenwire._common.checkpoint import (
    has_tokenizer,
    locate,
    read_config_json,
    read_generation_config,
    read_json,
    read_model_files,
)
from tokenwire._common.model_files import ModelFiles
from tokenwire.errors import SetupError
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.weights.stand_in_tokenizer import stand_in_files

log = logging.getLogger(__name__)

_LARGEST_DEFAULT_VOCABULARY = 262_208  # Gemma 3's. A config may leave its size to transformers


def read_served_files(options: EngineOptions, folder: Path) -> ModelFiles:
    """`folder` is the model's. It gives the generation defaults and its EOS ids, whichever tokenizer is used."""
    tokenizer_folder = _locate_tokenizer(options) or folder
    files = _read_tokenizer(options, folder, tokenizer_folder)
    eos_token_ids = set(files.eos_token_ids) | _eos_token_ids(options.hf_overrides or {})
    if tokenizer_folder != folder:
        files = dataclasses.replace(files, generation_config=read_generation_config(folder))
        eos_token_ids |= _eos_token_ids(read_config_json(folder)) | _eos_token_ids(files.generation_config)
    adapters = (entry.partition("=")[::2] for entry in options.lora_modules)
    changed = {name: own for name, path in adapters if path and (own := own_chat_templates(locate(path), files))}
    return dataclasses.replace(files, eos_token_ids=sorted(eos_token_ids), adapter_chat_templates=changed)


def own_chat_templates(adapter_folder: Path, model: ModelFiles) -> dict[str, str]:
    """Empty if the adapter has none, or has the model's."""
    templates = _chat_templates(adapter_folder)
    return {} if templates == model.chat_templates else templates


def _read_tokenizer(options: EngineOptions, folder: Path, tokenizer_folder: Path) -> ModelFiles:
    if tokenizer_folder != folder or has_tokenizer(folder):
        if options.skip_tokenizer_init:
            log.info("--skip-tokenizer-init is not needed: the model has a tokenizer, and token ids are always taken")
        return read_model_files(tokenizer_folder)
    if options.skip_tokenizer_init:
        return _stand_in(options, folder, ids_only=True)
    if options.load_format != "dummy":
        return read_model_files(folder)  # which says what to do
    log.warning(
        "%s has no tokenizer, so a stand-in is used, with a plain chat template. Most text takes a token for each "
        "byte. For real token counts, name a tokenizer with --tokenizer",
        options.model,
    )
    return _stand_in(options, folder, ids_only=False)


def _stand_in(options: EngineOptions, folder: Path, *, ids_only: bool) -> ModelFiles:
    generation_config = read_generation_config(folder)
    sections = [
        section
        for config in (options.hf_overrides or {}, read_config_json(folder))
        for section in (config.get("text_config"), config)
        if isinstance(section, dict)
    ]
    sizes = (size for section in sections if type(size := section.get("vocab_size")) is int)
    eos_token_ids = {id for section in (*sections, generation_config) for id in _eos_token_ids(section)}
    files = stand_in_files(next(sizes, _LARGEST_DEFAULT_VOCABULARY), eos_token_ids, generation_config)
    if not ids_only:
        return files
    return dataclasses.replace(files, ids_only=True, eos_token_ids=sorted(eos_token_ids), special_tokens={})


def _chat_templates(folder: Path) -> dict[str, str]:
    """The templates that were saved beside an adapter, by name. As in transformers, .jinja files come first."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        paths["default"] = default
    config = folder / "tokenizer_config.json"
    try:
        found = {name: path.read_text("utf-8") for name, path in paths.items()} or read_json(config).get(
            "chat_template"
        )
        if isinstance(found, list):
            return {str(each["name"]): str(each["template"]) for each in found}
        return {"default": found} if isinstance(found, str) else dict(found or {})
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise SetupError(f"cannot read the chat template in {folder}: {error!r}") from None


def _locate_tokenizer(options: EngineOptions) -> Path | None:
    """None if it is the model's own."""
    name = options.tokenizer or options.model
    if name == options.model and options.tokenizer_revision in (None, options.revision):
        return None
    try:
        return locate(name, options.tokenizer_revision)
    except SetupError as error:
        raise SetupError(f"--tokenizer: {str(error).replace('--revision', '--tokenizer-revision')}") from None


def _eos_token_ids(config: dict[str, object]) -> set[int]:
    value = config.get("eos_token_id")
    return {each for each in (value if isinstance(value, list) else [value]) if type(each) is int and 0 <= each < 2**31}
