"""An embedder's or a classifier's GGUF file gives what transformers computes from its dequantized weights."""

import numpy
import pytest
import torch
from torch.testing import assert_close

from tests.support.encoders import ENCODERS, encoder
from tests.support.gguf_files import gguf_checkpoint
from tests.support.quantized import oracle_folder
from tests.support.stepping import oracle_model
from tests.support.tiny import VOCAB_SIZE, tiny_checkpoint
from tokenwire import LLM
from tokenwire.errors import SetupError
from tokenwire_backend.models import read_config

QUERY, DOCUMENTS = "Which is it?", ["The cat sat on the mat.", "It is an Owl, or so it seems to the bored bear."]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "play", "##ing", "##s", "!", "[", "]"]
WORDPIECE = {
    "tokenizer.ggml.model": "bert",
    "tokenizer.ggml.tokens": PIECES[:5] + [each[2:] if "##" in each else f"▁{each}" for each in PIECES[5:]],
    "tokenizer.ggml.token_type": [3] * 5 + [1] * 7,
    "tokenizer.ggml.merges": ...,
}
BOS, EOS = 0, 2
_COMMON = {
    "block_count": 2,
    "context_length": 300,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.causal": False,
}
_BERT = _COMMON | {"attention.layer_norm_epsilon": 1e-12}
# As llama.cpp's converter writes them.
SETTINGS = {
    "bert": _BERT,
    "distilbert": _BERT,
    "roberta": _BERT | {"context_length": 298},
    "xlm-roberta": _BERT | {"context_length": 298},
    "modernbert": _COMMON
    | {"block_count": 3, "attention.sliding_window": 12, "attention.sliding_window_pattern": 2}
    | {"rope.freq_base": 160000.0, "rope.freq_base_swa": 10000.0, "rope.scaling.type": "none"}
    | {"attention.layer_norm_rms_epsilon": 1e-5, "classifier.pooling_type": 2, "classifier.activation": "gelu"}
    | {"hidden_activation": "gelu", "vocab_size": VOCAB_SIZE},
}


@pytest.fixture
def write(tmp_path):
    def write(family, settings=None, *, labels=0, vocabulary=None, **config):
        """The converter drops BERT's pooler."""
        kind = ("AutoModelForSequenceClassification", {"num_labels": labels}) if labels else ("AutoModel", {})
        encoder(tmp_path / "base", family, kind[0], **kind[1], **config)
        architecture = "modern-bert" if family == "modernbert" else "bert"
        metadata = {f"{architecture}.{key}": value for key, value in (SETTINGS[family] | (settings or {})).items()}
        metadata |= {"tokenizer.ggml.bos_token_id": BOS, "tokenizer.ggml.eos_token_id": EOS}
        return gguf_checkpoint(
            tmp_path / "model.gguf",
            tmp_path / "base",
            "Q8_0",
            {"general.architecture": architecture} | metadata | (vocabulary or {}),
            change=lambda tensors: {name: each for name, each in tensors.items() if "pooler" not in name},
        )

    return write


def served(path):
    return LLM(str(path), dtype="float32", cpu_arithmetic="float32", threads=1)


def oracle(path, auto_class, ids):
    import transformers

    model = getattr(transformers, auto_class).from_pretrained(oracle_folder(path), attn_implementation="eager")
    return model.requires_grad_(False)(torch.tensor([ids]))[0][0]


def own_ids(path, text):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(oracle_folder(path))(text, add_special_tokens=False)["input_ids"]


def test_every_encoder_that_gguf_can_hold_is_covered():
    assert ENCODERS.keys() - SETTINGS.keys() == {"mpnet"}


@pytest.mark.parametrize("family", SETTINGS)
def test_an_embedder_pools_as_its_file_says(write, family, caplog):
    with served(path := write(family, {"pooling_type": 1})) as llm:
        [result] = llm.embed(DOCUMENTS[1], use_tqdm=False)
    assert result.prompt_token_ids == [BOS, *own_ids(path, DOCUMENTS[1]), EOS]
    expected = torch.nn.functional.normalize(oracle(path, "AutoModel", result.prompt_token_ids).mean(0), dim=0)
    assert_close(torch.tensor(result.outputs.embedding), expected, atol=1e-4, rtol=0)
    assert "not applied" not in caplog.text


def test_wordpiece_splits_as_transformers_does_and_the_first_token_is_pooled_by_default(write):
    from transformers import BertTokenizer

    path, text = write("bert", vocabulary=WORDPIECE), "Playing Cafés! [zz] [MASK]"
    ids = BertTokenizer(vocab={piece: id for id, piece in enumerate(PIECES)})(text)["input_ids"]
    with served(path) as llm:
        [result] = llm.embed([text], use_tqdm=False)
    assert result.prompt_token_ids == ids
    expected = torch.nn.functional.normalize(oracle(path, "AutoModel", ids)[0], dim=0)
    assert_close(torch.tensor(result.outputs.embedding), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings", "config"),
    [
        ("distilbert", {"classifier.output_labels": ["bad", "fair", "good"]}, {}),
        ("roberta", {}, {}),
        ("modernbert", {"classifier.activation": "silu"}, {"classifier_activation": "silu"}),
        ("modernbert", {"classifier.pooling_type": ...}, {"classifier_pooling": "mean", "classifier_bias": True}),
    ],
)
def test_a_classifier_gives_transformers_probabilities(write, family, settings, config):
    with served(path := write(family, settings, labels=3, **config)) as llm:
        [result] = llm.classify(DOCUMENTS[1], use_tqdm=False)
    expected = oracle(path, "AutoModelForSequenceClassification", result.prompt_token_ids).softmax(-1)
    assert result.outputs.probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(("family", "between"), [("xlm-roberta", [EOS, EOS]), ("modernbert", [EOS])])
def test_a_reranker_reads_a_pair_as_its_family_does(write, family, between):
    with served(path := write(family, {"classifier.output_labels": ["LABEL_0"]}, labels=1)) as llm:
        results = llm.score(QUERY, DOCUMENTS, use_tqdm=False)
    for document, result in zip(DOCUMENTS, results, strict=True):
        ids = [BOS, *own_ids(path, QUERY), *between, *own_ids(path, document), EOS]
        assert result.prompt_token_ids == ids
        expected = oracle(path, "AutoModelForSequenceClassification", ids).sigmoid()
        assert result.outputs.score == pytest.approx(float(expected), abs=1e-4)


def test_a_bert_classifier_without_its_pooler_is_refused(write):
    with pytest.raises(SetupError, match="drops BERT's pooler"):
        read_config(write("bert", labels=1))


def test_qwen3s_reranker_scores_yes_against_no_in_its_files_markup(tmp_path):
    base, (yes, no) = tiny_checkpoint(tmp_path / "base", "qwen3", use_sliding_window=False), (90, 80)
    template = "<|im_start|>Query: {query}\nDocument: {document}<|im_end|>\n"
    metadata = {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}

    def keep_two_rows(tensors):
        head = tensors.pop("output.weight", tensors["token_embd.weight"])
        return tensors | {"cls.output.weight": (numpy.ascontiguousarray(head[0][[yes, no]]), head[1])}

    metadata["tokenizer.chat_template.rerank"] = template
    path = gguf_checkpoint(tmp_path / "m.gguf", base, {"ffn_down": "F32", "": "Q8_0"}, metadata, keep_two_rows)
    with served(path) as llm:
        results = llm.score(QUERY, DOCUMENTS, use_tqdm=False)
        [cut] = llm.score(QUERY, DOCUMENTS[1], truncate_prompt_tokens=30, use_tqdm=False)
        text = llm.get_tokenizer().decode(cut.prompt_token_ids)
    for document, result in zip(DOCUMENTS, results, strict=True):
        assert result.prompt_token_ids == own_ids(path, template.format(query=QUERY, document=document))
        logits = oracle_model(oracle_folder(path))(torch.tensor([result.prompt_token_ids])).logits[0, -1].detach()
        assert result.outputs.score == pytest.approx(float(logits[[yes, no]].softmax(0)[0]), abs=1e-4)
    assert len(cut.prompt_token_ids) == 30 and "Document: It" in text and text.endswith("<|im_end|>\n")
