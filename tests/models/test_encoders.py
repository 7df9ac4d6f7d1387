"""Encoders and classifiers, on tiny random checkpoints, against transformers and sentence-transformers."""

import numpy as np
import pytest
import torch

from tests.support.encoders import ENCODERS, encoder
from tests.support.engines import request, run
from tests.support.stepping import some_tokens
from tests.support.tiny import (
    randomize,
    sentence_transformers_files,
    tiny_checkpoint,
    tiny_model,
    tiny_tokenizer,
)
from tokenwire import LLM
from tokenwire.errors import RequestError, SetupError
from tokenwire_backend.build import build_engine
from tokenwire_backend.options import EngineOptions

PROMPTS = [[max(token, 3) for token in some_tokens(length)] for length in (290, 1, 37, 16)]
TEXTS = ["The cat sat on the mat.", "Hi", "It is an Owl, or so it seems to the bored bear."]


def pooled(engine, prompts, **settings):
    return [
        each.embedding
        for each in run(engine, *(request(id, prompt, task="pool", **settings) for id, prompt in enumerate(prompts)))
    ]


@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForMaskedLM"])
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoders_states_are_transformers_and_the_same_in_any_batch(tmp_path, family, auto_class):
    model = encoder(tmp_path, family, auto_class).base_model
    sentence_transformers_files(tmp_path, {"pooling_mode": "mean"})
    engine = build_engine(EngineOptions(str(tmp_path), threads=2))
    together = pooled(engine, PROMPTS)
    expected = [model(torch.tensor([prompt])).last_hidden_state[0].mean(0) for prompt in PROMPTS]
    np.testing.assert_allclose(together, torch.stack(expected), atol=1e-4)
    assert together == [pooled(engine, [prompt])[0] for prompt in PROMPTS]


@pytest.mark.parametrize("family", ENCODERS)
def test_a_classifiers_logits_are_transformers(tmp_path, family):
    model = encoder(tmp_path, family, "AutoModelForSequenceClassification", num_labels=3)
    prompts, has_types = PROMPTS[2:], family in ("bert", "xlm-roberta")
    types = [{"token_type_ids": (torch.arange(len(each)) >= 5).long()[None]} if has_types else {} for each in prompts]
    expected = [model(torch.tensor([prompt]), **each).logits for prompt, each in zip(prompts, types, strict=True)]
    engine = build_engine(EngineOptions(str(tmp_path), threads=1))
    np.testing.assert_allclose(pooled(engine, prompts, second_segment=5), torch.cat(expected), atol=2e-4)


@pytest.mark.parametrize("kernels", ["reference", "triton"])
def test_the_other_kernel_sets_run_an_encoder(tmp_path, kernels):
    model = encoder(tmp_path, "mpnet")
    engine = build_engine(EngineOptions(str(tmp_path), kernels=kernels, dtype="float32", threads=1))
    expected = [model(torch.tensor([prompt])).last_hidden_state[0, 0] for prompt in PROMPTS[1:]]
    np.testing.assert_allclose(
        pooled(engine, PROMPTS[1:]), torch.nn.functional.normalize(torch.stack(expected)), atol=1e-4
    )


@pytest.mark.parametrize("modes", [["cls", "max"], ["mean_sqrt_len_tokens", "weightedmean", "lasttoken"]])
def test_what_sentence_transformers_saves_is_followed(tmp_path, modes):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    encoder(tmp_path / "base", "bert")
    text = modules.Transformer(str(tmp_path / "base"), max_seq_length=24)
    text.tokenizer.pad_token = "<|endoftext|>"
    parts = [text, modules.Pooling(64, pooling_mode=modes, include_prompt=False), modules.Dense(64 * len(modes), 10)]
    oracle = SentenceTransformer(
        modules=parts, prompts={"query": "the query:"}, default_prompt_name="query", device="cpu"
    )
    oracle.save(str(tmp_path / "saved"), create_model_card=False)
    with LLM(tmp_path / "saved", threads=1) as llm:
        results = llm.embed(TEXTS, truncate_prompt_tokens=-1, use_tqdm=False)
        np.testing.assert_allclose([each.outputs.embedding for each in results], oracle.encode(TEXTS), atol=1e-4)
        with pytest.raises(RequestError, match="24"):
            llm.embed(TEXTS, use_tqdm=False)
        with pytest.raises(RequestError, match=r"embed.*score"):
            llm.generate("Hi", use_tqdm=False)


def test_a_decoder_classifies_by_its_last_token(tmp_path):
    from transformers import AutoModelForSequenceClassification

    model = randomize(AutoModelForSequenceClassification.from_config(tiny_model("qwen2", num_labels=3).config))
    model.save_pretrained(tmp_path)
    tiny_tokenizer(tmp_path)
    with LLM(tmp_path, threads=1, max_num_batched_tokens=8) as llm:
        for result in llm.classify(TEXTS, use_tqdm=False):
            expected = model(torch.tensor([result.prompt_token_ids])).logits[0].softmax(-1)
            assert result.outputs.probs == pytest.approx(expected.tolist(), abs=1e-4)
        with pytest.raises(RequestError, match="classify"):
            llm.embed("Hi", use_tqdm=False)


def test_a_language_model_reranks_by_two_of_its_tokens(tmp_path):
    folder, model = tiny_checkpoint(tmp_path, "qwen3"), tiny_model("qwen3")
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["n", "y"]}
    with LLM(folder, threads=1, hf_overrides=overrides) as llm:
        no, yes = llm.get_tokenizer().convert_tokens_to_ids(["n", "y"])
        for result in llm.score("Which?", TEXTS, use_tqdm=False):
            logits = model(torch.tensor([result.prompt_token_ids])).logits[0, -1].detach()
            assert result.outputs.score == pytest.approx(float((logits[yes] - logits[no]).sigmoid()), abs=1e-4)
    with pytest.raises(SetupError, match="'maybe'"):
        LLM(folder, hf_overrides=overrides | {"classifier_from_token": ["n", "maybe"]})
