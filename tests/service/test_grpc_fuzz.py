"""Whatever bytes a gRPC request holds, it gets a reply or a refusal, and the server goes on."""

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.calls import ask, failure, fake_text, stub, text_of
from tokenwire.v1 import inference_pb2 as pb

pytestmark = pytest.mark.slow

METHODS = pb.DESCRIPTOR.services_by_name["InferenceService"].methods_by_name
WORDS = ["", "user", "assistant", "tool", "system", "fake", "{}", "[", '{"type": "object"}', "<|im_end|>", "\0", "a|b"]
WORDS += ['{"type": "function", "function": {"name": "f"}}', '{"messages": 1}', '{"a": "\\ud800"}', "[" * 5000]
NUMBERS = st.integers(-2, 5) | st.sampled_from([257, 258, 8192, 2**31 - 1, -(2**31)])
SCALARS = {
    Field.CPPTYPE_STRING: st.sampled_from(WORDS) | st.text(max_size=20),
    Field.CPPTYPE_INT32: NUMBERS,
    Field.CPPTYPE_ENUM: NUMBERS,
    Field.CPPTYPE_INT64: st.integers(-(2**63), 2**63 - 1),
    Field.CPPTYPE_DOUBLE: st.floats(0, 1) | st.floats(),
    Field.CPPTYPE_BOOL: st.booleans(),
}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
VALID = {
    "Tokenize": [pb.TokenizeRequest(prompt="Hi"), pb.TokenizeRequest(chat=CHAT)],
    "Detokenize": [pb.DetokenizeRequest(token_ids=[72])],
    "Embed": [pb.EmbedRequest(inputs=[{"text": "Hi"}])],
}
GENERATE = [ask(max_tokens=3), pb.GenerateRequest(chat=CHAT, sampling={"max_tokens": 3})]


def values(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return st.dictionaries(*(values(part) for part in field.message_type.fields), max_size=2)
    one = messages(field.message_type) if field.message_type else SCALARS[field.cpp_type]
    one = one.map(str.encode) if field.type == Field.TYPE_BYTES else one
    repeated = hasattr(getattr(GetMessageClass(field.containing_type)(), field.name), "extend")
    return st.lists(one, max_size=3) if repeated else one


def messages(descriptor):
    """A few fields at a time, so that one bad value does not always hide behind another."""
    entries = st.one_of([st.tuples(st.just(field.name), values(field)) for field in descriptor.fields])
    return st.lists(entries, min_size=1, max_size=3).map(lambda some: GetMessageClass(descriptor)(**dict(some)))


@pytest.mark.parametrize("method", ["Generate", "GenerateStream", "Render", "Tokenize", "Detokenize", "Embed"])
def test_no_request_is_an_internal_error(pair, method):
    backend, server = pair
    backend.script = lambda _: b"ok"
    call = grpc.insecure_channel(server.address).unary_stream(f"/tokenwire.v1.InferenceService/{method}")
    changes = messages(METHODS[method].input_type).map(lambda message: message.SerializeToString())
    outcomes = set()

    # Joined protobuf messages merge, so each example is a valid request with something laid over it.
    @settings(max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(VALID.get(method, GENERATE)), changes, st.one_of(*[st.just(b"")] * 3, st.binary(max_size=8)))
    def check(valid, change, noise):
        replies = call(valid.SerializeToString() + change + noise, timeout=120)
        try:
            assert list(replies)
        except grpc.RpcError as error:
            assert error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND), error
        outcomes.add(replies.code())

    check()
    assert {grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT} <= outcomes
    backend.script = None
    assert text_of([stub(server).Generate(ask(max_tokens=3))]) == fake_text(3)


def test_a_malformed_message_ends_a_request_stream_by_name(pair):
    call = grpc.insecure_channel(pair[1].address).stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    error = failure(list, call(iter([b"\xff\xff"])))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "protobuf" in error.details()
