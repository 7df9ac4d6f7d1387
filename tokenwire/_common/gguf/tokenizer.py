"""Builds a GGUF file's tokenizer with its special tokens, and reads its chat templates."""

from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from tokenwire._common.gguf import vocabularies
from tokenwire._common.gguf.header import GgufHeader
from tokenwire._common.gguf.vocabularies import CONTROL, NORMAL, UNKNOWN, USER_DEFINED
from tokenwire._common.model_files import ModelFiles
from tokenwire.errors import SetupError

_BUILDERS = {
    "gpt2": vocabularies.byte_level,
    "llama": vocabularies.sentencepiece,
    "gemma4": vocabularies.gemma4,
    "t5": vocabularies.unigram,
}
# How each encoder reads two texts. Without WordPiece, the architecture `bert` is RoBERTa or XLM-RoBERTa.
_PAIRS = {"bert": "bos $A eos eos $B eos", "modern-bert": "bos $A eos $B eos"}
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one EOS token, often not the one that ends a turn in its template.
_ENDS_OF_TURN = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot|>",
    "<|eom|>",
    "<turn|>",
)


def model_files(header: GgufHeader, generation_config: dict[str, Any]) -> ModelFiles:
    if "tokenizer.ggml.tokens" not in header.metadata:
        raise SetupError(f"{header.path} has no tokenizer: name the original model with --tokenizer")
    tokens, types = _read_tokens(header)
    special = {name: tokens[id] for name, key in _SPECIAL_TOKENS.items() if (id := _token_id(header, key)) is not None}
    try:
        tokenizer = _build_tokenizer(header, tokens, types, special)
    except SetupError:
        raise
    except Exception as error:  # `tokenizers` raises no narrower type
        raise SetupError(f"cannot build the tokenizer of {header.path}: {error}") from None
    return ModelFiles(
        tokenizer_json=tokenizer.to_str(),
        special_tokens=special,
        chat_templates=_chat_templates(header),
        chat_template_source="the GGUF file",
        eos_token_ids=eos_token_ids(header),
        generation_config=generation_config,
    )


def eos_token_ids(header: GgufHeader) -> list[int]:
    ids = {id for key in ("eos", "eot", "eom") if (id := _token_id(header, key)) is not None}
    tokens, templates = header.get("tokenizer.ggml.tokens", list, []), "".join(_chat_templates(header).values())
    ends = {text for text in _ENDS_OF_TURN if text in templates}
    if "<|channel|>" in templates:  # in Harmony, <|end|> only closes one of a reply's messages
        ends = (ends - {"<|end|>"}) | {"<|return|>", "<|call|>"}
    if "<|tool_call>" in templates:  # Gemma 4 ends its calls by opening their results
        ends.add("<|tool_response>")
    return sorted(ids | {tokens.index(text) for text in ends if text in tokens})


def _chat_templates(header: GgufHeader) -> dict[str, str]:
    key = "tokenizer.chat_template"
    found = [name for name in header.metadata if name == key or name.startswith(f"{key}.")]
    return {name[len(key) + 1 :] or "default": header.get(name, str) for name in found}


def _token_id(header: GgufHeader, kind: str) -> int | None:
    """None also stands for an id outside the vocabulary, which some converters write for "none"."""
    id: int = header.get(f"tokenizer.ggml.{kind}_token_id", int, -1)
    return id if 0 <= id < len(header.get("tokenizer.ggml.tokens", list, [])) else None


def _read_tokens(header: GgufHeader) -> tuple[list[str], list[int]]:
    tokens = header.require("tokenizer.ggml.tokens", list)
    types = header.get("tokenizer.ggml.token_type", list, [NORMAL] * len(tokens))
    if not tokens or not isinstance(tokens[0], str) or len(types) != len(tokens):
        header.refuse("tokenizer.ggml.tokens", "it must list strings, with a token_type for each")
    return tokens, types


def _build_tokenizer(header: GgufHeader, tokens: list[str], types: list[int], special: dict[str, str]) -> Tokenizer:
    size = len(tokens)
    while size > 1 and tokens[size - 1] == f"[PAD{size - 1}]":  # the converter pads to the embedding's height
        size -= 1
    vocabulary: dict[str, int] = {}
    for id, token in enumerate(tokens[:size]):
        vocabulary[token if token and token not in vocabulary else f"[PAD{id}]"] = id
    if header.require("tokenizer.ggml.model", str) == "bert":
        return vocabularies.wordpiece(header, vocabulary, types)
    if (builder := _BUILDERS.get(header.require("tokenizer.ggml.model", str))) is None:
        reason = f"only {', '.join(_BUILDERS)} and bert are read. Name the original model with --tokenizer"
        header.refuse("tokenizer.ggml.model", reason)
    tokenizer, adds_bos = builder(header, vocabulary, types, special)

    # The file does not record that Phi-3's markers take the white space after them, nor an encoder's mask that before.
    architecture = header.get("general.architecture", str)
    strips = architecture == "phi3" and builder is vocabularies.sentencepiece
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=types[id] != USER_DEFINED or token in special.values(),
                normalized=False,
                lstrip=architecture in _PAIRS and id == _token_id(header, "mask"),
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, id in vocabulary.items()
            if types[id] in (UNKNOWN, CONTROL, USER_DEFINED) or (types[id] != NORMAL and token in special.values())
        ]
    )
    _add_bos_and_eos(tokenizer, header, tokens, adds_bos)
    return tokenizer


def _add_bos_and_eos(tokenizer: Tokenizer, header: GgufHeader, tokens: list[str], adds_bos: bool) -> None:
    """`adds_bos` is for a decoder's file that does not say."""
    pair = _PAIRS.get(header.get("general.architecture", str))
    defaults = {"bos": adds_bos or bool(pair), "eos": bool(pair)}
    wanted = [kind for kind, on in defaults.items() if header.get(f"tokenizer.ggml.add_{kind}_token", bool, on)]
    added = {kind: id for kind in wanted if (id := _token_id(header, kind)) is not None}

    def template(pieces: str) -> list[str]:
        return [piece for piece in pieces.split() if piece[0] == "$" or piece in added]

    if added:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=template("bos $A eos"),
            pair=template(pair or "$A $B:1"),
            special_tokens=[{"id": kind, "ids": [id], "tokens": [tokens[id]]} for kind, id in added.items()],
        )
