"""Images in a prompt, on tiny random checkpoints, against transformers."""

import pytest

from tests.support.vision import IMAGE, VISION_FAMILIES, noise_image, oracle_logprobs, showing, tiny_vision_checkpoint
from tokenwire import LLM, SamplingParams
from tokenwire.errors import RequestError, SetupError

WIDE, TALL, OTHER = noise_image(56, 24), noise_image(16, 40, seed=1), noise_image(56, 24, seed=2)
CHATS = [showing("Look at", WIDE, "and", TALL, "now."), showing("Look at", OTHER, "and", TALL, "now."), showing(TALL)]
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module", params=VISION_FAMILIES)
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, *tiny_vision_checkpoint(folder, request.param)


def replies(llm, chats):
    outputs = (result.outputs[0] for result in llm.chat(chats, GREEDY, use_tqdm=False))
    return [[(id, at[id].logprob) for id, at in zip(each.token_ids, each.logprobs, strict=True)] for each in outputs]


def test_replies_are_transformers_whatever_the_chunks_the_batch_and_the_cache(checkpoint):
    folder, model, pixels = checkpoint
    with LLM(folder, threads=1, block_size=4) as llm:
        [result] = llm.chat(CHATS[0], GREEDY, use_tqdm=False)
        alone = [replies(llm, [chat])[0] for chat in CHATS]
        [again] = llm.chat(CHATS[0], GREEDY, use_tqdm=False)
        [text] = llm.chat(showing("Users may write <image> and <open>."), GREEDY, use_tqdm=False)
    prompt, tokens = result.prompt_token_ids, list(result.outputs[0].token_ids)
    expected = oracle_logprobs(model, pixels, prompt + tokens, [WIDE, TALL])[len(prompt) - 1 : -1].max(-1)
    assert tokens == expected.indices.tolist()
    assert [logprob for _, logprob in alone[0]] == pytest.approx(expected.values.tolist(), abs=1e-3)
    assert alone[0] != alone[1] and again.num_cached_tokens > 0 and text.finished

    # Steps that end inside images, drafts, and a cache so small that sequences are preempted.
    blocks = (len(prompt) + 24) // 4 + 12
    flags = {"max_num_batched_tokens": 7, "num_gpu_blocks_override": blocks, "num_speculative_tokens": 2}
    with LLM(folder, threads=1, block_size=4, **flags) as llm:
        assert replies(llm, CHATS * 2) == alone * 2


def test_flags_about_images(tmp_path):
    tiny_vision_checkpoint(tmp_path, "qwen3_vl")
    with LLM(tmp_path, threads=1, language_model_only=True) as llm, pytest.raises(RequestError, match="image"):
        replies(llm, CHATS)
    with LLM(tmp_path, threads=1, mm_processor_kwargs={"size": {"shortest_edge": 64, "longest_edge": 256}}) as llm:
        [result] = llm.chat(showing(noise_image(64, 64)), GREEDY, use_tqdm=False)
        assert result.prompt_token_ids.count(IMAGE) == 4
    with pytest.raises(SetupError, match="sise"):
        LLM(tmp_path, mm_processor_kwargs={"sise": 1})
