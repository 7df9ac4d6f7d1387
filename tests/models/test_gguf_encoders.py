"""A BERT embedder's GGUF file gives the vectors that transformers computes from its dequantized weights."""

import numpy
import pytest
import torch
from torch.testing import assert_close

from tests.support.gguf_files import gguf_checkpoint
from tests.support.quantized import oracle_folder
from tests.support.tiny import randomize, tiny_tokenizer
from tokenwire import LLM
from tokenwire.errors import SetupError
from tokenwire_backend.models import read_config

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "play", "##ing", "##s", "!", "[", "]"]
METADATA = {
    "general.architecture": "bert",
    "bert.block_count": 2,
    "bert.context_length": 32,
    "bert.embedding_length": 64,
    "bert.feed_forward_length": 96,
    "bert.attention.head_count": 4,
    "bert.attention.layer_norm_epsilon": 1e-12,
    "bert.attention.causal": False,
    "bert.pooling_type": 1,
    "tokenizer.ggml.model": "bert",
    "tokenizer.ggml.tokens": PIECES[:5] + [each[2:] if "##" in each else f"▁{each}" for each in PIECES[5:]],
    "tokenizer.ggml.token_type": [3] * 5 + [1] * 7,
    **dict.fromkeys(["tokenizer.ggml.merges", "tokenizer.chat_template"], ...),
}


@pytest.fixture
def write(tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = BertConfig(vocab_size=len(PIECES), max_position_embeddings=32, **sizes)
    randomize(BertModel(config, add_pooling_layer=False)).save_pretrained(base := tmp_path / "base")
    tiny_tokenizer(base)
    return lambda metadata, **more: gguf_checkpoint(tmp_path / "model.gguf", base, "Q8_0", METADATA | metadata, **more)


def test_texts_are_split_and_embedded_as_by_transformers(write):
    from transformers import BertModel, BertTokenizer

    path, text = write({}), "Playing Cafés! [zz] [MASK]"
    ids = BertTokenizer(vocab={piece: id for id, piece in enumerate(PIECES)})(text)["input_ids"]
    states = BertModel.from_pretrained(oracle_folder(path))(torch.tensor([ids])).last_hidden_state[0].detach()
    with LLM(str(path), dtype="float32", cpu_arithmetic="float32", threads=1) as llm:
        [result] = llm.embed([text], use_tqdm=False)
    assert result.prompt_token_ids == ids
    expected = torch.nn.functional.normalize(states.mean(0), dim=0)
    assert_close(torch.tensor(result.outputs.embedding), expected, atol=1e-4, rtol=0)


def test_a_classifier_or_a_file_with_no_pooling_is_refused(write):
    head = {"cls.output.weight": (numpy.ones((1, 64), numpy.float32), "F32")}
    with pytest.raises(SetupError, match="a classifier or a reranker"):
        read_config(write({}, change=lambda tensors: tensors | head))
    with pytest.raises(SetupError, match="must say how its embeddings are pooled"):
        read_config(write({"bert.pooling_type": ...}))
