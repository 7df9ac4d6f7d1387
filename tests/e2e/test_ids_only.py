"""`--skip-tokenizer-init`: a model with no tokenizer takes and gives token ids, and refuses text by name."""

import shutil

import httpx
import pytest

from tests.support.processes import serve
from tests.support.stepping import assert_greedy, oracle_model
from tests.support.tiny import tiny_checkpoint
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.weights.served_files import read_served_files

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="module")
def post(whole, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(whole / name, folder)
    with serve(folder, "--skip-tokenizer-init", "--threads", 1) as server, httpx.Client(base_url=server.url) as client:
        yield lambda path, **body: client.post(path, json=body, timeout=60)


def test_ids_give_transformers_ids_and_no_text(post, whole):
    asked = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    [choice] = post("/v1/completions", **asked, logprobs=3, ignore_eos=True).json()["choices"]
    ids = choice["token_ids"]
    assert_greedy(oracle_model(whole), PROMPT, ids)
    assert (len(ids), choice["text"]) == (6, "")
    assert choice["logprobs"]["tokens"] == [f"token_id:{id}" for id in ids]
    assert [len(top) for top in choice["logprobs"]["top_logprobs"]] == [3] * 6

    [stopped] = post("/v1/completions", **asked, stop_token_ids=ids[:1]).json()["choices"]
    assert (stopped["token_ids"], stopped["finish_reason"]) == (ids[:1], "stop")
    assert post("/v1/embeddings", input=PROMPT).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/completions", {"prompt": "Hi"}, "prompt"),
        ("/v1/completions", {"prompt": PROMPT, "stop": "END", "stream": True}, "stop"),
        ("/v1/completions", {"prompt": PROMPT, "bad_words": ["no"]}, "bad_words"),
        ("/v1/completions", {"prompt": PROMPT, "structured_outputs": {"regex": "a+"}}, "structured_outputs.regex"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "messages"),
        ("/v1/embeddings", {"input": "Hi"}, "input"),
        ("/v1/score", {"queries": "Hi", "documents": ["Ho"]}, "queries"),
        ("/tokenize", {"prompt": "Hi"}, "prompt"),
        ("/detokenize", {"tokens": PROMPT}, "tokens"),
    ],
)
def test_what_needs_text_is_refused(post, path, body, field):
    response = post(path, **body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field)
    assert "require a tokenizer" in error["message"]


def test_a_model_with_a_tokenizer_keeps_it(whole):
    skipping, plain = (EngineOptions(str(whole), skip_tokenizer_init=skips) for skips in (True, False))
    assert read_served_files(skipping, whole) == read_served_files(plain, whole)
