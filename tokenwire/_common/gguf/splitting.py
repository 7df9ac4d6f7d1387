"""How byte-level tokenizers cut text into the words that they merge within. A GGUF file only names its way."""

import re
from typing import NamedTuple


class Splitting(NamedTuple):
    pattern: str | None = None  # None is GPT-2's
    first: tuple[str, ...] = ()  # patterns that cut the text before that one
    single_digits: bool = False
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges
    composes: bool = False  # text is put in Unicode's NFC first
    adds_bos: bool = False  # unless the file says


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
# The letters that have a case, as DeepSeek V2 lists them.
_CASED = re.sub(
    r"(\w+)\s*",
    r"\\x{\1}",
    """\
41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 388-38A 38C 38E-3A1 3A3-3F5
3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A 1E00-1F15
1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC
1FD0-1FD3 1FD6-1FDB 1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D
212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 A640-A66D A680-A69B
A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A 10400-1044F 104B0-104D3 104D8-104FB
10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943""",
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[{_CASED}]+",
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
    r"\s+$",
    r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+",
)
_DEEPSEEK_V3 = (r"\p{N}{1,3}", r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+")
_DEEPSEEK_V3_WORDS = (r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*")


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    word = rf"{_LEAD}\p{{L}}+" if letters == r"\p{L}" else f"{_LEAD}[{letters}]+"
    return "|".join([_CONTRACTION, word, digits, rf" ?[^\s{letters}\p{{N}}]+[\r\n]*", _SPACES])


def _cased_words(ending: str, upper: str = _UPPER, lower: str = _LOWER) -> list[str]:
    return [f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"]


def _by_case(digits: str, ending: str = "") -> str:
    return "|".join([*_cased_words(ending), digits, _SYMBOLS + r"[\r\n/]*", _SPACES])


def _by_case_with_han_apart() -> str:
    words = _cased_words(f"{_CONTRACTION}?", *(letters[:-1] + r"&&[^\p{Han}]]" for letters in (_UPPER, _LOWER)))
    return "|".join([r"\p{Han}+", *words, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES])


SPLITTINGS = {
    name: splitting
    for names, splitting in {
        ("default", "gpt-2", "phi-2", "mpt", "olmo", "roberta-bpe"): Splitting(),
        ("modern-bert",): Splitting(composes=True),
        ("smollm", "starcoder", "refact", "command-r", "exaone"): Splitting(single_digits=True),
        ("llama-bpe", "llama3", "llama-v3"): Splitting(_by_letters(r"\p{N}{1,3}"), whole_words=True, adds_bos=True),
        ("dbrx", "smaug-bpe"): Splitting(_by_letters(r"\p{N}{1,3}")),
        ("qwen2", "deepseek-r1-qwen"): Splitting(_by_letters(r"\p{N}"), composes=True),
        ("tekken", "pixtral"): Splitting(_by_case(r"\p{N}"), whole_words=True, adds_bos=True),
        ("gpt-4o", "llama4"): Splitting(_by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?")),
        ("minimax-m2",): Splitting(_by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?"), composes=True),
        ("qwen35",): Splitting(_by_letters(r"\p{N}", r"\p{L}\p{M}"), composes=True),
        ("glm4",): Splitting(_by_letters(r"\p{N}{1,3}"), whole_words=True),
        ("kimi-k2",): Splitting(_by_case_with_han_apart(), whole_words=True),
        ("deepseek-llm",): Splitting(r"\p{N}", _DEEPSEEK_V2),
        ("deepseek-v3", "joyai-llm"): Splitting("|".join([*_DEEPSEEK_V3_WORDS, _SPACES]), _DEEPSEEK_V3),
    }.items()
    for name in names
}
"""By `tokenizer.ggml.pre`."""
