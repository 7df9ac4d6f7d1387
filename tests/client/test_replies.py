from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tokenwire._common.replies import join
from tokenwire.v1 import inference_pb2 as pb


@settings(deadline=None, max_examples=40, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.tuples(st.integers(0, 2), st.text(), st.text(), st.lists(st.integers(0, 99)))))
def test_interleaved_choices_join_by_index(parts):
    whole = join(
        pb.GenerateResponse(choices=[pb.Choice(index=index, text=text, reasoning_content=reasoning, token_ids=ids)])
        for index, text, reasoning, ids in parts
    )
    assert [choice.index for choice in whole.choices] == sorted({part[0] for part in parts})
    for choice in whole.choices:
        own = [part for part in parts if part[0] == choice.index]
        assert choice.text == "".join(part[1] for part in own)
        assert choice.reasoning_content == "".join(part[2] for part in own)
        assert list(choice.token_ids) == [token for part in own for token in part[3]]


def test_calls_endings_and_zero_values_survive():
    def calls(*each):
        return [pb.Choice(tool_calls=each)]

    ending = pb.Choice(finish_reason=pb.FINISH_REASON_TOOL_CALLS, stop_token_id=0, seed=0)
    whole = join(
        [
            pb.GenerateResponse(id="r", model="m", prompt_token_ids=[1], prompt_logprobs=[pb.TokenLogprobs()]),
            pb.GenerateResponse(id="r", prompt_logprobs=[pb.TokenLogprobs()]),
            pb.GenerateResponse(choices=calls(pb.ToolCall(id="a", name="f", arguments='{"x"'))),
            pb.GenerateResponse(choices=calls(pb.ToolCall(arguments=":1}"), pb.ToolCall(index=1, id="b", name="g"))),
            pb.GenerateResponse(choices=[ending], usage=pb.Usage(completion_tokens=4)),
        ]
    )
    ending.tool_calls.extend(
        [pb.ToolCall(id="a", name="f", arguments='{"x":1}'), pb.ToolCall(index=1, id="b", name="g")]
    )
    assert whole == pb.GenerateResponse(
        id="r",
        model="m",
        prompt_token_ids=[1],
        prompt_logprobs=[pb.TokenLogprobs()] * 2,
        choices=[ending],
        usage=pb.Usage(completion_tokens=4),
    )
