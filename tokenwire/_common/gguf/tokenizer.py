"""Builds a GGUF file's tokenizer and reads its chat templates.

A file holds the vocabulary, but only a name for the way that text is split before merging. transformers' converter
lacks some of those names and falls back silently, so the pipeline is put together here.
"""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tokenwire._common.gguf.header import GgufHeader
from tokenwire._common.gguf.splitting import SPLITTINGS
from tokenwire._common.model_files import ModelFiles
from tokenwire.errors import SetupError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5  # token types
_SPACE = "▁"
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
    types = header.get("tokenizer.ggml.token_type", list, [_NORMAL] * len(tokens))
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
        return _wordpiece(header, vocabulary, types)
    builders = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}
    if (builder := builders.get(header.require("tokenizer.ggml.model", str))) is None:
        reason = f"only {', '.join(builders)} and bert are read. Name the original model with --tokenizer"
        header.refuse("tokenizer.ggml.model", reason)
    tokenizer, adds_bos = builder(header, vocabulary, types, special)

    # Phi-3's own tokenizer drops the white space after its markers, which the file does not record.
    strips = header.get("general.architecture", str) == "phi3" and builder is _sentencepiece
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=types[id] != _USER_DEFINED or token in special.values(),
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, id in vocabulary.items()
            if types[id] in (_UNKNOWN, _CONTROL, _USER_DEFINED) or (types[id] != _NORMAL and token in special.values())
        ]
    )
    wanted = {"bos": header.get("tokenizer.ggml.add_bos_token", bool, adds_bos)}
    wanted["eos"] = header.get("tokenizer.ggml.add_eos_token", bool, False)
    added = {kind: found for kind, on in wanted.items() if on and (found := _token_id(header, kind)) is not None}
    if added:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in added],
            special_tokens=[{"id": kind, "ids": [id], "tokens": [tokens[id]]} for kind, id in added.items()],
        )
    return tokenizer


def _byte_level(
    header: GgufHeader, vocabulary: dict[str, int], types: list[int], special: dict[str, str]
) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether it adds BOS by default."""
    splitting = SPLITTINGS.get(header.get("tokenizer.ggml.pre", str, "default"))
    if splitting is None:
        header.refuse(
            "tokenizer.ggml.pre", "that way to split text is unknown. Name the original model with --tokenizer"
        )
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(header), ignore_merges=splitting.whole_words))
    steps = [pre_tokenizers.Digits(individual_digits=True)] if splitting.single_digits else []
    if splitting.pattern:
        steps += [pre_tokenizers.Split(Regex(each), "isolated") for each in (*splitting.first, splitting.pattern)]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer, splitting.adds_bos


def _gemma4(
    header: GgufHeader, vocabulary: dict[str, int], types: list[int], special: dict[str, str]
) -> tuple[Tokenizer, bool]:
    """SentencePiece's pieces, with listed merges and no space before a text."""
    unknown = special.get("unk_token")
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(header), unk_token=unknown, fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer, True


def _wordpiece(header: GgufHeader, vocabulary: dict[str, int], types: list[int]) -> Tokenizer:
    """The file marks the pieces that start a word, where BERT marks the others with ##."""
    pieces = {
        token[1:] if token[0] == _SPACE else token if token[0] + token[-1] == "[]" else f"##{token}": id
        for token, id in vocabulary.items()
    }
    if missing := [token for token in ("[UNK]", "[CLS]", "[SEP]") if token not in pieces]:
        raise SetupError(f"{header.path} has no {missing[0]} token: name the original model with --tokenizer")
    tokenizer = Tokenizer(models.WordPiece(pieces, unk_token="[UNK]"))
    lowercase = header.get("tokenizer.ggml.normalizer.lowercase", bool, True)
    strips = header.get("tokenizer.ggml.normalizer.strip_accents", bool, lowercase)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strips)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", pieces["[SEP]"]), ("[CLS]", pieces["[CLS]"]))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens([token for token, id in pieces.items() if types[id] in (_UNKNOWN, _CONTROL)])
    return tokenizer


def _merges(header: GgufHeader) -> list[tuple[str, ...]]:
    return [tuple(merge.split(" ", 1)) for merge in header.get("tokenizer.ggml.merges", list, [])]


def _sentencepiece(
    header: GgufHeader, vocabulary: dict[str, int], types: list[int], special: dict[str, str]
) -> tuple[Tokenizer, bool]:
    """SentencePiece joins the neighbours whose union has the best score. As BPE, every cut of a token is a merge."""
    scores = header.get("tokenizer.ggml.scores", list, [0.0] * len(types))
    pieces = {token for token, id in vocabulary.items() if types[id] == _NORMAL}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(pieces, key=lambda token: (-scores[vocabulary[token]], vocabulary[token]))
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in pieces and token[cut:] in pieces
    ]
    unknown = special.get("unk_token") or next((t for t, id in vocabulary.items() if types[id] == _UNKNOWN), None)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    prefixes = header.get("tokenizer.ggml.add_space_prefix", bool, True)
    if prefixes and header.get("general.architecture", str) != "phi3":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
    else:  # Phi-3 puts a space before the text that follows each marker too
        before = [normalizers.Prepend(_SPACE)] if prefixes else []
        tokenizer.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefixes else steps)
    return tokenizer, True
