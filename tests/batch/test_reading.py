"""Every shape and every way of saving a file, up to the request that a row becomes."""

import gzip
import json
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tokenwire.batch.dataset import open_dataset
from tokenwire.batch.options import RowOptions
from tokenwire.batch.rows import Rows
from tokenwire.cli.batch import translate
from tokenwire.client._requests import generate_request
from tokenwire.errors import SetupError


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


QUESTION = turns(("system", "Be brief"), ("user", "Wie geht's? 🌶"))
CHAT = {"id": "a", "messages": [*QUESTION, *turns(("assistant", "Gut"))]}
ROWS = [CHAT, {"prompt": "line\u2028break\u0085"}, {"id": 7, "text": "x" * 70_000}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
TOOL = {"name": "wx", "description": "Weather", "parameters": {"type": "object"}}
CALL = {"name": "wx", "arguments": {"city": "Bern"}}


@pytest.fixture
def read(tmp_path):
    def read(content, last_turn="regenerate"):
        path = tmp_path / "data.jsonl"
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        with open_dataset(str(path)) as dataset:
            return list(Rows(dataset, {}, translate, RowOptions(last_turn=last_turn)))

    return read


@pytest.mark.parametrize(
    "content",
    [
        CHAT,
        {"type": "conversation", "instances": [
            {"conversation_id": "a", "system": "Be brief", "tools": [""], "messages": CHAT["messages"][1:]}
        ]},
        [{"id": "a", "system": "Be brief", "tools": "[]", "conversations": [
            {"from": "human", "value": "Wie geht's? 🌶"}, {"from": "gpt", "value": "Gut", "weight": 1}
        ]}],
        [{"ID": "a", "Conversations": [
            {"From": " System", "Value": "Be brief"},
            {"from": "USER", "value": "Wie geht's? 🌶"},
            {"from": "GPT", "value": "Gut"},
        ]}],
        [{"id": "a", "system": "Be brief", "instruction": "Wie geht's? 🌶", "input": "", "output": "Gut"}],
        [{"id": "a", "system": "Be brief", "instruction": "Wie geht's? 🌶", "input": float("nan"), "output": "Gut"}],
        {"id": "a", "prompt": QUESTION, "completion": "Gut"},
    ],
)  # fmt: skip
def test_one_conversation_in_every_shape(read, content):
    [row] = read(content)
    assert (row.id, row.requests, row.kept) == ("a", [generate_request(QUESTION, {})], {"reference": "Gut"})


@pytest.mark.parametrize(
    ("content", "prompt", "kept"),
    [
        ({"instances": [{"text": "Once"}], "type": "text_only"}, "Once", {}),
        ({"type": "text2text", "instances": [{"input": "1+1=", "output": "2"}]}, "1+1=", {"reference": "2"}),
        ({"prompt": "1+1=", "completion": "2"}, "1+1=", {"reference": "2"}),
        ({"prompt": [5, 6]}, [5, 6], {}),
        (
            {"instruction": "Add", "input": "1 2", "output": 3, "history": [["Hi", "Hello"]]},
            turns(("user", "Hi"), ("assistant", "Hello"), ("user", "Add\n1 2")),
            {"reference": "3"},
        ),
        ({"messages": [*QUESTION, {"role": "assistant", "content": ""}]}, QUESTION, {}),
        (
            {"tools": ["Search: finds pages"], "messages": QUESTION[1:]},
            [*turns(("system", "Search: finds pages")), QUESTION[1]],
            {},
        ),
    ],
)
def test_other_shapes(read, content, prompt, kept):
    [row] = read(content)
    assert (row.requests, row.kept) == ([generate_request(prompt, {})], kept)


@pytest.mark.parametrize(
    "content",
    [
        {"tools": json.dumps([TOOL]), "conversations": [
            {"from": "human", "value": "Bern?"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "rain"},
        ]},
        {"tools": [json.dumps(TOOL)], "messages": turns(
            ("user", "Bern?"), ("function", json.dumps(CALL)), ("observation", "rain")
        )},
        {"tools": [{"type": "function", "function": TOOL}], "messages": [
            {"role": "user", "content": "Bern?"},
            {"role": "assistant", "tool_calls": [{"function": CALL}]},
            {"role": "tool", "content": "rain"},
        ]},
    ],
)  # fmt: skip
def test_tools_in_every_shape(read, content):
    messages = [
        {"role": "user", "content": "Bern?"},
        {"role": "assistant", "tool_calls": [{"id": "call00001", "function": CALL}]},
        {"role": "tool", "content": "rain", "tool_call_id": "call00001"},
    ]
    [row] = read(content)
    assert row.requests == [generate_request(messages, {"tools": [{"type": "function", "function": TOOL}]})]


def test_an_alpaca_row_without_an_instruction_is_still_a_conversation(read):
    rows = read([{"instruction": None, "input": "Hi"}, {"input": "Hi"}])
    assert [row.requests for row in rows] == [[generate_request(turns(("user", "Hi")), {})]] * 2


def test_a_last_turn_that_calls_a_tool_is_kept_too(read):
    [row] = read({"messages": [*QUESTION, {"role": "assistant", "tool_calls": [{"function": CALL}]}]})
    assert row.kept["reference_tool_calls"] == [{"name": "wx", "arguments": '{"city": "Bern"}'}]


def test_the_last_turn_may_be_continued_or_refused(read):
    [row] = read(CHAT, "continue")
    assert (row.requests, row.kept) == ([generate_request(CHAT["messages"], {"continue_final_message": True})], {})
    assert read(CHAT, "fail")[0].failure.code == "ends_on_assistant"


SAVED = {
    "bom": LINES.encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "utf-16 without a mark": LINES.encode("utf-16-be"),
    "crlf": LINES.replace("\n", "\r\n"),
    "cr": LINES.replace("\n", "\r"),
    "blank lines": "\n \n" + LINES.replace("\n", "\n\n\t\n"),
    "no last newline": LINES.rstrip(),
    "joined files": LINES.replace("\n", "\n\ufeff") + "\x1a",
    "commas": LINES.replace("\n", ",\n"),
    "comments": "// exported\n" + LINES + "# end\n",
    "array": ARRAY,
    "array in a fence": f"```json\n{ARRAY}\n```",
    "array on one line": json.dumps(ROWS),
    "array in utf-16": ARRAY.replace("\n", "\r\n").encode("utf-16"),
    "array with a last comma": ARRAY[:-1] + ",]",
    "two arrays": json.dumps(ROWS[:1]) + json.dumps(ROWS[1:]),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lmflow": json.dumps({"type": "conversation", "instances": ROWS}, indent=1),
    "lmflow on one line": json.dumps({"type": "conversation", "instances": ROWS}),
    "gzip": gzip.compress(LINES.encode()),
    "gzip of utf-16": gzip.compress(ARRAY.encode("utf-16")),
}


@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them(read, how):
    def essence(rows):
        return [(row.index, row.id, row.requests, row.kept, row.failure, row.digest) for row in rows]

    clean = read(LINES)
    assert [row.failure for row in clean] == [None] * 3
    assert essence(read(SAVED[how])) == essence(clean)


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@settings(deadline=None, max_examples=60, suppress_health_check=[HealthCheck.too_slow])
@given(rows=st.lists(values, min_size=1, max_size=4), indent=st.sampled_from([None, 2]), cut=st.floats(0, 1))
def test_an_array_reads_as_json_does_wherever_the_buffer_ends(tmp_path_factory, rows, indent, cut):
    text = json.dumps(rows, indent=indent)
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_text(" " * (65536 - int(cut * len(text))) + text)
    with open_dataset(str(path)) as dataset:
        assert [record.value for record in dataset] == rows


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b"prompt,answer", "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": ' + b"[" * 100_000, "nested"),
        (b'{"prompt": ""}', "empty"),
        (b'{"prompt": 5}', "must be a string"),
        (b'{"prompt": [99999999999]}', "range"),
        (b"[1, 2]", "must be a JSON object"),
        (b"{", "not valid JSON"),
        (b'"text"', "must be a JSON object"),
        (b'{"question": "a"}', "only for question"),
        (b'{"messages": []}', "one or more"),
        (b'{"messages": ["Hi"]}', "messages[0] must be a JSON object"),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}', "narrator"),
        (b'{"messages": [{"role": "user"}]}', "content"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "nothing but"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', 'must be "text"'),
        (b'{"conversations": [{"from": "function_call", "value": "wx()"}]}', "each call"),
        (b'{"instruction": "a", "history": ["b"]}', "pairs"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_line_spoils_only_its_row(read, line, words):
    first, good, last = read(b"\n".join([line, b'{"prompt": "a"}', line]))
    assert good.failure is None
    assert words in first.failure.message
    assert last.failure == first.failure


@settings(deadline=None, max_examples=100, suppress_health_check=[HealthCheck.too_slow])
@given(data=st.data())
def test_no_row_raises(tmp_path_factory, data):
    names = "messages conversations instruction prompt input output history system tools tool_choice role content"
    names += " tool_calls function_call function name arguments id custom_id url body user assistant tool type text"
    words = st.sampled_from([*names.split(), "/v1/completions", "/v1/chat/completions", "{}", "[1]", "\ud800"])
    value = st.recursive(
        st.none() | st.integers() | st.floats() | words,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=4),
        max_leaves=8,
    )
    turn = st.fixed_dictionaries({"role": words}, optional=dict.fromkeys(("content", "tool_calls", "name"), value))
    path = tmp_path_factory.getbasetemp() / "odd.json"
    path.write_text(json.dumps([data.draw(value), {"messages": data.draw(st.lists(turn, max_size=3))}]))
    with open_dataset(str(path)) as dataset:
        assert [bool(row.requests) != bool(row.failure) for row in Rows(dataset, {}, translate, RowOptions())] == [
            True,
            True,
        ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('[\n{"prompt": "a"}\n{"prompt": "b"}]', "Expecting ',' at line 3"),
        (ARRAY[:-3], "cut short"),
        ("My test set\n" + ARRAY, "line 1, near 'My test set"),
        ('{"type": "text_only",\n"instances": [{"text": a}]}', "line 2"),
        (gzip.compress(LINES.encode(), mtime=0)[:-20], "cannot read"),
        (b"PAR1\x15\x04", "Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_split_into_rows_names_the_cause(read, content, words):
    with pytest.raises(SetupError, match=words):
        read(content)


def test_a_folder_is_its_data_files_in_name_order(tmp_path):
    for name in ("b.json", "a.JSON", "._a.json", "notes.txt"):
        (tmp_path / name).write_text(json.dumps({"type": "text_only", "instances": [{"text": name}]}))
    with open_dataset(str(tmp_path)) as dataset:
        assert [record.value["text"] for record in dataset] == ["a.JSON", "b.json"]


@pytest.mark.parametrize("wrap", ["[{}]", '{{"instances": [{}]}}'])
def test_a_large_array_is_not_held_in_memory(tmp_path, wrap):
    path = tmp_path / "large.json"
    path.write_text(wrap.format(",".join([json.dumps({"text": "x" * 2000})] * 5000)))
    tracemalloc.start()
    try:
        with open_dataset(str(path)) as dataset:
            assert sum(1 for _ in dataset) == 5000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()
