"""What a GGUF file gives apart from its weights: the way to name it, its tokenizer and its templates."""

import gzip
import json

import gguf
import pytest
from tokenizers import Tokenizer

from tests.support import shared_data
from tokenwire._common.checkpoint import locate, read_model_files
from tokenwire._common.gguf.finding import choose_files
from tokenwire.errors import SetupError

TEXTS = ["Hello, world! It's 12345.", "  two\n\n\tlines  ", "naïve 🦙 日本語", "<|user|>\nhi<|end|>\n<|im_start|>x"]
SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
NAMES = [
    *(
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "m-BF16.gguf",
        "m.f16.gguf",
        "mmproj-F16.gguf",
        "a-Q2_K.gguf",
        "b-Q2_K.gguf",
    ),
    *("m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf", "m-Q6_K-00001-of-00002.gguf", *SPLIT),
]


def write_vocabulary(path, architecture="llama", **metadata):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        name = key.replace("__", ".") if "__" in key else f"tokenizer.ggml.{key}"
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def tokenizer_of(path):
    return Tokenizer.from_str(read_model_files(path).tokenizer_json)


@pytest.mark.parametrize(
    ("wanted", "files"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("Q8_0", SPLIT),
        (SPLIT[1], SPLIT),
        ("Q6_K", []),
        ("Q2_K", []),
        ("Q4_K", []),
    ],
)
def test_a_type_names_one_complete_model(wanted, files):
    assert choose_files(NAMES, wanted) == files


def test_a_local_model_is_named_by_its_file_its_folder_or_its_type(tmp_path):
    first = write_vocabulary(tmp_path / "m-Q4_0.gguf")
    assert locate(str(tmp_path)) == locate(str(first)) == first
    second, blob = write_vocabulary(tmp_path / "m-Q8_0.gguf"), write_vocabulary(tmp_path / "sha256-0")
    assert (locate(f"{tmp_path}:Q8_0"), locate(str(blob))) == (second, blob)
    with pytest.raises(SetupError, match=r"it has m-Q4_0\.gguf, m-Q8_0\.gguf"):
        locate(str(tmp_path))
    with pytest.raises(SetupError, match=r"there is no file missing\.gguf"):
        locate("missing.gguf")


def test_a_sentencepiece_vocabulary_merges_by_score_and_falls_back_to_bytes(tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    path = write_vocabulary(
        tmp_path / "m.gguf",
        model="llama",
        tokens=["<unk>", "<s>", "</s>", "<0x21>", *pieces, "<end_of_turn>", "<think>", "[PAD13]"],
        scores=[0.0] * 4 + list(pieces.values()) + [0.0] * 3,
        token_type=[2, 3, 3, 6] + [1] * 7 + [3, 4, 5],
        bos_token_id=1,
        eos_token_id=2,
        tokenizer__chat_template="{{ bos_token }}<end_of_turn>",
        tokenizer__chat_template__tool_use="tools",
        general__sampling__temp=0.7,
    )
    files, tokenizer = read_model_files(path), tokenizer_of(path)
    encoding = tokenizer.encode("abc!<think><end_of_turn>")
    assert encoding.tokens == ["<s>", "▁a", "bc", "<0x21>", "<think>", "<end_of_turn>"]
    assert (tokenizer.decode(encoding.ids), tokenizer.get_vocab_size()) == ("abc!<think>", 13)
    assert (files.eos_token_ids, files.generation_config) == ([2, 11], {"temperature": 0.7})
    assert (list(files.chat_templates), files.special_tokens["bos_token"]) == (["default", "tool_use"], "<s>")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"model": "gpt2", "pre": "novel"}, "tokenizer.ggml.pre to 'novel'.* --tokenizer"),
        ({"model": "rwkv"}, "tokenizer.ggml.model to 'rwkv'"),
        ({"model": "gpt2", "merges": ["a z"]}, "cannot build the tokenizer of"),
        ({"model": "gpt2", "token_type": [1]}, "a token_type for each"),
    ],
)
def test_a_tokenizer_is_never_guessed(tmp_path, metadata, message):
    with pytest.raises(SetupError, match=message):
        read_model_files(write_vocabulary(tmp_path / "m.gguf", tokens=["a", "b"], **metadata))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("qwen35", "It|'S| camelCase| |1|2|3|4| (|x|)| 中文and| हिन्दी"),
        ("glm4", "It|'S| camelCase| |123|4| (|x|)| 中文and| ह|िन|्द|ी"),
        ("llama4", "It'S| camel|Case| |123|4| (|x|)| 中文and| हिन्दी"),
        ("minimax-m2", "It'S| camel|Case| |123|4| (|x|)| 中文and| हिन्दी"),
        ("kimi-k2", "It'S| camel|Case| |123|4| (|x|)| |中文|and| हिन्दी"),
        ("deepseek-v3", "It|'S| camelCase| |123|4| (|x|)| |中文|and| हिन्दी"),
        ("deepseek-llm", "It|'|S| camelCase| |1|2|3|4| (|x|)| |中文|and| |हिन्दी"),
    ],
)
def test_each_way_to_split_text(tmp_path, name, words):
    tokenizer, text = (
        tokenizer_of(write_vocabulary(tmp_path / "m.gguf", model="gpt2", pre=name, tokens=["a"])),
        words.replace("|", ""),
    )
    assert "|".join(text[start:end] for _, (start, end) in tokenizer.pre_tokenizer.pre_tokenize_str(text)) == words


def test_gemma_4s_vocabulary_merges_as_listed_and_has_no_space_before_a_text(tmp_path):
    tokens, types = ["<bos>", "<0x21>", "▁", "a", "b", "ab", "▁a"], [3, 6, 1, 1, 1, 1, 1]
    settings = {"model": "gemma4", "merges": ["▁ a", "a b"], "bos_token_id": 0}
    tokenizer = tokenizer_of(write_vocabulary(tmp_path / "m.gguf", tokens=tokens, token_type=types, **settings))
    encoding = tokenizer.encode("ab ab!")
    assert encoding.tokens == ["<bos>", "ab", "▁a", "b", "<0x21>"] and tokenizer.decode(encoding.ids) == "ab ab!"


def test_a_unigram_vocabulary_splits_as_xlm_robertas_tokenizer_does(tmp_path):
    from transformers import XLMRobertaTokenizer

    pieces = {"▁": -3.0, "a": -4.0, "b": -4.0, "c": -4.0, "▁a": -5.0, "▁ab": -2.0, "bc": -1.0, "▁abc": -9.0}
    scores = dict.fromkeys(("<s>", "<pad>", "</s>", "<unk>"), 0.0) | pieces
    path = write_vocabulary(
        tmp_path / "m.gguf",
        "bert",
        model="t5",
        tokens=list(scores),
        scores=list(scores.values()),
        token_type=[3, 3, 3, 2] + [1] * len(pieces),
        remove_extra_whitespaces=True,
        bos_token_id=0,
        eos_token_id=2,
    )
    texts = " abc  ab\tzz ", "cab</s>"
    assert tokenizer_of(path).encode(*texts).ids == XLMRobertaTokenizer(vocab=list(scores.items()))(*texts)["input_ids"]


@pytest.mark.parametrize(
    ("markup", "ends"),
    [
        ("<|end|>", "<|end|>"),
        ("<|channel|> <|end|> <|call|> <|return|>", "<|call|> <|return|>"),
        ("<|tool_call> <|tool_response> <turn|>", "<|tool_response> <turn|>"),
        ("<|header_start|> <|eot|> <|eom|>", "<|eot|> <|eom|>"),
    ],
)
def test_a_reply_ends_where_its_templates_turns_and_calls_do(tmp_path, markup, ends):
    tokens = markup.split()
    path = write_vocabulary(tmp_path / "m.gguf", model="gpt2", tokens=tokens, tokenizer__chat_template=markup)
    assert [tokens[id] for id in read_model_files(path).eos_token_ids] == ends.split()


def assert_rebuilt(tmp_path, tokenizer_json, architecture, **metadata):
    original, stored = Tokenizer.from_str(tokenizer_json), json.loads(tokenizer_json)
    tokens = [original.id_to_token(id) for id in range(original.get_vocab_size())]
    added = {each["id"]: 3 if each["special"] else 4 for each in stored["added_tokens"]}
    metadata |= {"tokens": tokens, "token_type": [added.get(id, 1) for id in range(len(tokens))]}
    merges = [each if isinstance(each, str) else " ".join(each) for each in stored["model"]["merges"]]
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
    scores = {"scores": [-float(ranks.get(token, 0)) for token in tokens]}
    metadata |= {"merges": merges} if metadata["model"] == "gpt2" else scores
    rebuilt = tokenizer_of(write_vocabulary(tmp_path / "m.gguf", architecture, **metadata))
    for text in TEXTS:
        ids = original.encode(text, add_special_tokens=False).ids
        assert rebuilt.encode(text, add_special_tokens=False).ids == ids
        assert rebuilt.decode(ids) == original.decode(ids)


@pytest.mark.slow
def test_smollms_tokenizer_is_rebuilt(tmp_path, smol_folder):
    assert_rebuilt(tmp_path, (smol_folder / "tokenizer.json").read_text(), "llama", model="gpt2", pre="smollm")


@pytest.mark.slow
def test_published_tokenizers_are_rebuilt(tmp_path):
    folder = shared_data("tokenizers")
    qwen = gzip.decompress((folder / "qwen/tokenizer.json.gz").read_bytes()).decode()
    assert_rebuilt(tmp_path, qwen, "qwen2", model="gpt2", pre="qwen2")
    assert_rebuilt(tmp_path, (folder / "phi3/tokenizer.json").read_text(), "phi3", model="llama")
