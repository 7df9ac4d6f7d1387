"""Embedders, a reranker and a classifier on their real weights, against sentence-transformers and transformers."""

import json
import subprocess
import sys

import httpx
import numpy as np
import pytest

from tests.support.processes import serve
from tokenwire import LLM
from tokenwire.client import Client

pytestmark = pytest.mark.slow

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has a population of 3,520,031 registered inhabitants.",
    "Naïve CAFÉ owners 喜欢 tea 🍵",
    "This film is a dull, lifeless mess.",
    "A wonderful museum lies on an island in the river. " * 60,
]


@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"],
)
def test_embeddings_are_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(name, device="cpu").encode(TEXTS)
    with LLM(name) as llm:
        vectors = [each.outputs.embedding for each in llm.embed(TEXTS, truncate_prompt_tokens=-1, use_tqdm=False)]
        assert llm.embed(TEXTS[1], use_tqdm=False)[0].outputs.embedding == vectors[1]
        [similarity] = llm.score(TEXTS[0], TEXTS[2], use_tqdm=False)
    np.testing.assert_allclose(vectors, expected, atol=1e-4)
    assert similarity.outputs.score == pytest.approx(expected[0] @ expected[2], abs=1e-4)


def test_a_cross_encoder_reranks_on_every_api(tmp_path):
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = CrossEncoder(name, device="cpu").predict([(QUERY, text) for text in TEXTS])
    best_first, body = list(np.argsort(-expected)), {"query": QUERY, "documents": TEXTS, "truncate_prompt_tokens": -1}
    with serve(name) as server, Client(server.address) as client:
        for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
            results = httpx.post(server.url + path, json=body | {"top_n": 3}).json()["results"]
            assert [each["index"] for each in results] == best_first[:3]
            assert results[0]["relevance_score"] == pytest.approx(expected.max(), abs=1e-3)
            assert results[0]["document"]["text"] == TEXTS[0]
        pairs = {"text_1": QUERY, "text_2": TEXTS, "truncate_prompt_tokens": -1}
        scores = [each["score"] for each in httpx.post(f"{server.url}/v1/score", json=pairs).json()["data"]]
        assert scores == pytest.approx(expected, abs=1e-3)
        ranked = client.rerank(QUERY, TEXTS, truncate_prompt_tokens=-1)
        assert [each.index for each in ranked.results] == best_first

        too_long = httpx.post(f"{server.url}/v1/rerank", json={"query": QUERY, "documents": TEXTS})
        assert too_long.status_code == 400 and "512" in too_long.text
        chat = httpx.post(f"{server.url}/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]})
        assert chat.status_code == 400 and "score" in chat.text

    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/score", "body": pairs}))
    subprocess.run([sys.executable, "-m", "tokenwire", "batch", source, "-o", output, "--model", name], check=True)
    assert [each["score"] for each in json.loads(output.read_text())["response"]["body"]["data"]] == scores


def test_a_classifier_names_its_labels():
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = pipeline("text-classification", name, device="cpu")(TEXTS, truncation=True)
    with serve(name, "--tensor-parallel-size", 2) as server:
        data = httpx.post(
            f"{server.url}/classify", json={"input": TEXTS, "truncate_prompt_tokens": -1}, timeout=60
        ).json()["data"]
    assert [each["label"] for each in data] == [each["label"] for each in expected]
    assert [max(each["probs"]) for each in data] == pytest.approx([each["score"] for each in expected], abs=1e-4)
