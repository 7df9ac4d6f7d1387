"""The counts that are taken before parsing, against what a parser finds."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenwire._common import input_size
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb

TEXT = st.text('"\\{[:,a', max_size=8)
VALUES = st.recursive(TEXT | st.integers(0, 9), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def structures(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(structures, value.values()))
    return 1 + sum(map(structures, value)) if isinstance(value, list) else 0


@given(st.lists(VALUES), st.integers(1, 9))
def test_json_is_counted_exactly_whatever_its_strings_hold_and_wherever_it_is_sliced(value, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(input_size, "ALWAYS_FITS", 0)
        patch.setattr(input_size, "_SLICE_BYTES", size)
        patch.setattr(input_size, "MAX_STRUCTURES", structures(value))
        input_size.check_json_size(json.dumps(value).encode())
        patch.setattr(input_size, "MAX_STRUCTURES", structures(value) - 1)
        with pytest.raises(RequestError, match="tools holds more than"):
            input_size.check_json_size(json.dumps(value).encode(), "tools")


@pytest.mark.parametrize(
    ("request_", "limit", "count"),
    [
        (pb.GenerateRequest(chat={"messages": [{}] * 50}), "MAX_STRUCTURES", 51),
        (pb.GenerateRequest(sampling={"logit_bias": dict.fromkeys(range(50), 1), "top_p": 1}), "MAX_STRUCTURES", 52),
        (pb.GenerateRequest(prompt="x" * 999, priority=-1), "MAX_STRUCTURES", 2),
        (pb.GenerateRequest(token_ids={"ids": [1, 300, 70000] * 20}), "MAX_ITEMS", 60),
    ],
)
def test_protobuf_fields_are_counted_exactly(request_, limit, count, monkeypatch):
    data = request_.SerializeToString()
    monkeypatch.setattr(input_size, limit, count)
    for end in range(len(data) + 1):  # what is cut short is for the parser to refuse
        input_size.check_protobuf_size(data[:end], request_.DESCRIPTOR)
    monkeypatch.setattr(input_size, limit, count - 1)
    with pytest.raises(RequestError, match="which is the limit"):
        input_size.check_protobuf_size(data, request_.DESCRIPTOR)
