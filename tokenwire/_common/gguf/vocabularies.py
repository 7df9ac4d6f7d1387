"""A tokenizer for each kind of vocabulary that a GGUF file may hold.

A file has the tokens, but only a name for the way that text is split before merging. transformers' converter lacks
some of those names and falls back silently, so the pipelines are put together here.
"""

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tokenwire._common.gguf.header import GgufHeader
from tokenwire._common.gguf.splitting import SPLITTINGS
from tokenwire.errors import SetupError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # token types
_SPACE = "▁"


def byte_level(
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
    if header.get("tokenizer.ggml.normalizer.nfc", bool, splitting.composes):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer, splitting.adds_bos


def gemma4(
    header: GgufHeader, vocabulary: dict[str, int], types: list[int], special: dict[str, str]
) -> tuple[Tokenizer, bool]:
    """SentencePiece's pieces, with listed merges and no space before a text."""
    unknown = special.get("unk_token")
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(header), unk_token=unknown, fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer, True


def wordpiece(header: GgufHeader, vocabulary: dict[str, int], types: list[int]) -> Tokenizer:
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
    tokenizer.add_special_tokens([token for token, id in pieces.items() if types[id] in (UNKNOWN, CONTROL)])
    return tokenizer


def sentencepiece(
    header: GgufHeader, vocabulary: dict[str, int], types: list[int], special: dict[str, str]
) -> tuple[Tokenizer, bool]:
    """SentencePiece joins the neighbours whose union has the best score. As BPE, every cut of a token is a merge."""
    scores = header.get("tokenizer.ggml.scores", list, [0.0] * len(types))
    pieces = {token for token, id in vocabulary.items() if types[id] == NORMAL}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(pieces, key=lambda token: (-scores[vocabulary[token]], vocabulary[token]))
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in pieces and token[cut:] in pieces
    ]
    unknown = special.get("unk_token") or next((t for t, id in vocabulary.items() if types[id] == UNKNOWN), None)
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


def unigram(
    header: GgufHeader, vocabulary: dict[str, int], types: list[int], special: dict[str, str]
) -> tuple[Tokenizer, bool]:
    """XLM-RoBERTa's SentencePiece, which cuts each word into the pieces with the best sum of scores."""
    unknown = types.index(UNKNOWN) if UNKNOWN in types else None
    scores = header.require("tokenizer.ggml.scores", list)
    tokenizer = Tokenizer(models.Unigram([(token, scores[id]) for token, id in vocabulary.items()], unknown))
    if table := header.get("tokenizer.ggml.precompiled_charsmap", list):
        tokenizer.normalizer = normalizers.Precompiled(bytes(byte & 0xFF for byte in table))
    scheme = "always" if header.get("tokenizer.ggml.add_space_prefix", bool, True) else "never"
    collapses = header.get("tokenizer.ggml.remove_extra_whitespaces", bool, False)
    steps = [pre_tokenizers.WhitespaceSplit()] if collapses else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.Metaspace(_SPACE, scheme)])
    tokenizer.decoder = decoders.Metaspace(_SPACE, scheme)
    return tokenizer, False


def _merges(header: GgufHeader) -> list[tuple[str, ...]]:
    return [tuple(merge.split(" ", 1)) for merge in header.get("tokenizer.ggml.merges", list, [])]
