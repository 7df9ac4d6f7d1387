"""Several choices, logprobs, large replies and resuming."""

import random

import pytest

from tests.support.text import KINDS, WEATHER, bytewise, complete, prepare, served, small, small_files, user
from tokenwire._common.replies import join
from tokenwire.backend.v1.engine_pb2 import FINISH_LENGTH, Logprobs, Output
from tokenwire.v1 import inference_pb2 as pb


def test_choice_zero_keeps_the_seed_and_each_reported_seed_repeats_its_choice():
    model = small()
    seeds = [
        [complete(model, seed=seed, n=4).reply().submit(at).sampling.seed for at in range(4)] for seed in (0, 1, -1)
    ]
    assert [each[0] for each in seeds] == [0, 1, -1]
    assert len({seed for each in seeds for seed in each}) == 12
    reply = complete(model, seed=1, n=4).reply()
    for index in (2, 0, 3, 1):
        assert not reply.done
        assert reply.feed(index, Output(token_ids=[70] * (index + 1), finish=FINISH_LENGTH, cached_tokens=index + 1))
        message = reply.take()
        assert [(choice.index, choice.seed) for choice in message.choices] == [(index, seeds[1][index])]
        assert message.HasField("usage") == reply.done == (index == 1)
    assert (message.usage.completion_tokens, message.usage.cached_tokens) == (10, 1)
    assert reply.take() is None


def test_a_reader_that_is_behind_gets_one_merged_message_and_late_outputs_are_ignored():
    model = small()
    reply = complete(model, stop=["!"]).reply()
    assert reply.take() is None
    assert [reply.feed(0, Output(token_ids=[id])) for id in bytewise(model, "ab!cd")] == [
        False,
        False,
        True,
        True,
        True,
    ]
    (message,) = iter(reply.take, None)
    assert (message.choices[0].text, message.usage.completion_tokens) == ("ab", 3)


def test_logprobs_carry_each_tokens_exact_bytes():
    model = small()
    ids, reply = bytewise(model, "é"), complete(model, logprobs=1).reply()
    logprobs = [Logprobs(logprob=-1, top_token_ids=[id], top_logprobs=[-0.5]) for id in reversed(ids)]
    reply.feed(0, Output(token_ids=ids, logprobs=logprobs, finish=FINISH_LENGTH))
    first = reply.take().choices[0].logprobs[0]
    assert first.token == pb.Logprob(token_id=ids[0], logprob=-1, text="\ufffd", raw=b"\xc3")
    assert list(first.top) == [pb.Logprob(token_id=ids[1], logprob=-0.5, text="\ufffd", raw=b"\xa9")]


def test_prompt_logprobs_come_once_and_first_even_across_a_resume():
    prepared = complete(small(), "abcde", echo=True, logprobs=0, n=2, max_tokens=0)
    reply, count = prepared.reply(), len(prepared.token_ids)
    entries = [Logprobs(logprob=-at) for at in range(1, count)]
    assert [reply.submit(at).sampling.HasField("prompt_logprobs") for at in (0, 1)] == [True, False]
    reply.feed(1, Output(finish=FINISH_LENGTH))
    reply.feed(0, Output(prompt_logprobs=entries[:3]))
    messages = list(iter(reply.take, None))
    assert not any(message.choices for message in messages)

    assert reply.submit(0).sampling.HasField("prompt_logprobs")
    reply.feed(0, Output(prompt_logprobs=entries[:2]))
    reply.feed(0, Output(prompt_logprobs=entries[2:]))
    assert not reply.submit(0).sampling.HasField("prompt_logprobs")
    reply.feed(0, Output(finish=FINISH_LENGTH))
    whole = join([*messages, *iter(reply.take, None)])
    assert [(each.token.token_id, each.token.logprob) for each in whole.prompt_logprobs] == [
        (id, -at) for at, id in enumerate(prepared.token_ids)
    ]
    assert not whole.prompt_logprobs[0].token.HasField("logprob")
    assert [choice.text for choice in whole.choices] == ["abcde"] * 2


def test_a_large_reply_is_split_into_messages_of_at_most_a_megabyte():
    model = served(small_files(), max_model_len=10**6)
    entry = Logprobs(logprob=-1, top_token_ids=range(20), top_logprobs=[-2] * 20)
    reply = complete(model, "x" * 3000, logprobs=20, echo=True, n=2).reply()
    reply.feed(0, Output(prompt_logprobs=[entry] * 3000))
    for index in range(2):
        reply.feed(index, Output(token_ids=bytewise(model, "y") * 3000, logprobs=[entry] * 3000, finish=FINISH_LENGTH))
    messages = list(iter(reply.take, None))
    assert max(message.ByteSize() for message in messages) < 1 << 20 < sum(message.ByteSize() for message in messages)
    assert sum(bool(choice.finish_reason) for message in messages for choice in message.choices) == 2
    whole = join(messages)
    assert [(choice.text, len(choice.logprobs)) for choice in whole.choices] == [("x" * 3000 + "y" * 3000, 3000)] * 2

    reply = complete(model, "🌶" * 50_000, echo=True, n=16, max_tokens=0).reply()
    for index in range(16):
        reply.feed(index, Output(finish=FINISH_LENGTH))
    messages = list(iter(reply.take, None))
    assert max(message.ByteSize() for message in messages) < 1 << 20
    assert {choice.text for choice in join(messages).choices} == {"🌶" * 50_000}


@pytest.mark.parametrize("kind", KINDS)
def test_resuming_anywhere_loses_and_repeats_nothing(kind):
    model, rng = small(kind), random.Random(3)
    ids = bytewise(model, '<think>你</think>ST🌶<tool_call>{"name":"wx","arguments":{"a":"好"}}</tool_call> STOP more')
    prepared = prepare(model, user("Hi"), tools=[WEATHER], sampling={"stop": ["STOP"], "n": 2, "seed": 5})
    results = []
    for _ in range(20):
        reply, running, messages = prepared.reply(), [0, 1], []
        while running:
            # Each backend knows only what the submit tells it.
            index = rng.choice(running)
            submit = reply.submit(index)
            start = len(submit.output_token_ids)
            assert (list(submit.prompt_token_ids), list(submit.output_token_ids)) == (prepared.token_ids, ids[:start])
            if reply.feed(index, Output(token_ids=ids[start : start + rng.randrange(1, 9)])):
                running.remove(index)
            messages += iter(reply.take, None)
        results.append(join(messages))
    assert all(each == results[0] for each in results)
    choice = results[0].choices[1]
    assert (choice.reasoning_content, choice.text, choice.tool_calls[0].arguments) == ("你", "ST🌶", '{"a":"好"}')
