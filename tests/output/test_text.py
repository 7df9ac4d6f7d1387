"""Detokenizing and stopping, on byte-level and SentencePiece-style tokenizers."""

import random

import pytest

from tests.support import shared_data
from tests.support.text import KINDS, bytewise, complete, ids_of, play, served, small, stream
from tokenwire._common.checkpoint import read_model_files
from tokenwire._common.replies import join
from tokenwire.backend.v1 import engine_pb2
from tokenwire.v1 import inference_pb2 as pb

STOP = engine_pb2.FINISH_STOP


@pytest.fixture(scope="module")
def smol(smol_files):
    return served(smol_files)


@pytest.fixture(scope="module")
def phi3():
    return served(read_model_files(shared_data("tokenizers/phi3")))


@pytest.fixture(params=[*KINDS, "smol", "phi3"])
def model(request):
    return small(request.param) if request.param in KINDS else request.getfixturevalue(request.param)


def paris(model, count=8):
    (token,) = ids_of(model, " Paris")
    return [token] * count


def test_a_character_split_over_tokens_is_sent_whole(model):
    ids = ids_of(model, " Hello 你好 🌶")
    texts = [message.choices[0].text for message in stream(complete(model), ids, range(len(ids)))]
    assert "".join(texts) == " Hello 你好 🌶"
    assert len(texts) < len(ids)


def test_known_ids_of_real_tokenizers(smol, phi3):
    assert play(complete(smol), [19556, 15107, 230, 131]).choices[0].text == "Hello 🌶"
    assert play(complete(smol), [230] * 3).choices[0].text == "\ufffd" * 3
    assert play(complete(phi3), [231, 192, 163, 231, 263]).choices[0].text == "你\ufffd a"


def test_the_first_token_keeps_its_space(model):
    ids = ids_of(model, " world")
    assert len(ids) == 1
    assert play(complete(model, "Hello"), ids).choices[0].text == " world"
    assert play(complete(model, "Hello", echo=True), ids).choices[0].text == "Hello world"


@pytest.mark.parametrize("kind", KINDS)
def test_any_tokens_give_the_lossy_decoding_of_their_bytes(kind):
    model, rng = small(kind), random.Random(0)
    for _ in range(200):
        ids = [rng.randrange(model.info.vocab_size) for _ in range(rng.randrange(1, 12))]
        expected = b"".join(model.detokenizer[id] for id in ids).decode(errors="replace")
        assert play(complete(model, skip_special_tokens=False), ids).choices[0].text == expected


@pytest.mark.parametrize(
    ("stop", "text", "matched", "tokens"),
    [
        (["Pari"], " ", "Pari", 1),
        (["is Pa"], " Par", "is Pa", 2),
        (["Paris"], " ", "Paris", 1),
        (["ris", "Pa"], " ", "Pa", 1),
        (["Pa", "ris"], " ", "Pa", 1),
        (["s", "aris"], " P", "aris", 1),
    ],
)
def test_stop_strings(model, stop, text, matched, tokens):
    reply = play(complete(model, stop=stop, logprobs=0, return_token_ids=True), paris(model))
    (choice,) = reply.choices
    assert (choice.text, choice.stop_string, choice.finish_reason) == (text, matched, pb.FINISH_REASON_STOP)
    assert len(choice.token_ids) == len(choice.logprobs) == reply.usage.completion_tokens == tokens
    kept = play(complete(model, stop=stop, include_stop_str_in_output=True), paris(model))
    assert kept.choices[0].text == text + matched


def test_held_back_text_is_released_when_no_stop_comes(model):
    (choice,) = play(complete(model, stop=["Paris, France"]), paris(model, 2)).choices
    assert (choice.text, choice.finish_reason) == (" Paris Paris", pb.FINISH_REASON_LENGTH)
    assert choice.WhichOneof("matched_stop") is None


def test_min_tokens_puts_off_a_stop_string(model):
    assert play(complete(model, stop=["Paris"], min_tokens=2), paris(model)).choices[0].text == " Paris Paris "


def test_a_stop_string_is_not_looked_for_in_the_echo(model):
    assert play(complete(model, "Paris", echo=True, stop=["s P"]), paris(model, 1)).choices[0].text == "Paris Paris"


def test_a_stop_token_is_counted_and_not_shown(model):
    ids = paris(model, 2)
    reply = play(complete(model, stop_token_ids=ids[:1], return_token_ids=True), ids, STOP)
    (choice,) = reply.choices
    assert (choice.text, choice.stop_token_id, list(choice.token_ids)) == (" Paris", ids[0], ids)
    assert play(complete(model, include_stop_str_in_output=True), ids, STOP).choices[0].text == " Paris Paris"


def test_special_tokens(model):
    eos = model.info.eos_token_ids[0]
    ids, name = [*paris(model, 1), eos, *paris(model, 1), eos], model.detokenizer.decode([eos])

    def text(**sampling):
        return play(complete(model, **sampling), ids, STOP).choices[0].text

    assert text() == text(include_stop_str_in_output=True) == " Paris Paris"
    assert text(skip_special_tokens=False) == f" Paris{name} Paris"
    assert text(skip_special_tokens=False, include_stop_str_in_output=True) == f" Paris{name} Paris{name}"
    assert text(stop=[name]) == " Paris"


@pytest.mark.parametrize("kind", KINDS)
def test_stops_agree_with_a_search_of_the_whole_text_wherever_it_is_cut(kind):
    model, rng = small(kind), random.Random(1)
    for _ in range(400):
        text = "".join(rng.choices(["a", "s", " ", "is", " Paris", "你", "\0"], k=rng.randrange(1, 14)))
        stops = ["".join(rng.choices("asi P你\0", k=rng.randrange(1, 4))) for _ in range(rng.randrange(1, 4))]
        expected = text
        for end in range(len(text), 0, -1):
            if ending := [stop for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end - max(map(len, ending))]
        for ids in (ids_of(model, text), bytewise(model, text)):
            messages = stream(complete(model, stop=stops), ids, rng.choices(range(len(ids)), k=3))
            assert join(messages).choices[0].text == expected, (text, stops)
