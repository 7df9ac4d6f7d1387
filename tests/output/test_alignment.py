"""A chat's logprobs cover exactly its text."""

import pytest

from tests.support.text import KINDS, WEATHER, bytewise, ids_of, play, prepare, small, stream, user
from tokenwire.backend.v1 import engine_pb2

CALL = '<tool_call>{"name": "wx", "arguments": {"city": "Paris"}}</tool_call>'
CASES = [
    ("Hello 你 world", [], "Hello 你 world"),
    ("Hello<|user|>world", [], "Helloworld"),
    ("Hello world. Paris", [" world"], "Hello"),
    ("Hello the capital of", ["pit"], "Hello the ca"),
    ("Hello the capital", [" capital city"], "Hello the capital"),
    ("<think>\nParis\n</think>\n\nParis is", [], "Paris is"),
    ("<think>Paris", [], ""),
    (f"Paris \n{CALL}\nParis", [], "ParisParis"),
    ("a <tool_call> oops", [], "a <tool_call> oops"),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("script", "stop", "text"), CASES)
def test_the_tokens_of_the_logprobs_join_to_the_text(kind, script, stop, text):
    model = small(kind)
    prepared = prepare(model, user("Hi"), tools=[WEATHER], sampling={"logprobs": 0, "stop": stop})
    for token_ids in [ids_of(model, script), *([] if "<|" in script else [bytewise(model, script)])]:
        token_ids.append(model.info.eos_token_ids[0])
        (choice,) = play(prepared, token_ids, engine_pb2.FINISH_STOP).choices
        assert choice.text == text == b"".join(entry.token.raw for entry in choice.logprobs).decode()
        # `stream` gives the token at each position that position, negated, as its logprob.
        assert all(token_ids[round(-entry.token.logprob)] == entry.token.token_id for entry in choice.logprobs)


def test_an_entry_is_of_the_answer_and_not_of_the_same_word_in_the_reasoning():
    model = small()
    token_ids = ids_of(model, "<think> Paris</think> Paris")
    (choice,) = play(prepare(model, user("Hi"), sampling={"logprobs": 0}), token_ids).choices
    assert [entry.token.logprob for entry in choice.logprobs] == [1 - len(token_ids)]


def test_each_message_has_the_logprobs_of_its_own_text():
    model = small()
    token_ids = ids_of(model, "Hello 你 the world")
    prepared = prepare(model, user("Hi"), sampling={"logprobs": 0, "stop": [" the end"]})
    for message in stream(prepared, token_ids, range(len(token_ids))):
        (choice,) = message.choices
        assert b"".join(entry.token.raw for entry in choice.logprobs).decode() == choice.text


def test_with_token_ids_every_token_keeps_its_entry():
    model = small()
    token_ids = [*ids_of(model, "<think>a</think>b"), model.info.eos_token_ids[0]]
    prepared = prepare(model, user("Hi"), sampling={"logprobs": 0, "return_token_ids": True})
    (choice,) = play(prepared, token_ids, engine_pb2.FINISH_STOP).choices
    assert [entry.token.token_id for entry in choice.logprobs] == token_ids
