"""CSV, TSV and Parquet give the requests that the same rows give as JSON Lines."""

import csv
import gzip
import io
import json
import os

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from tests.support.commands import read_lines, write_lines
from tokenwire.batch.dataset import open_dataset
from tokenwire.batch.options import RowOptions
from tokenwire.batch.rows import Rows
from tokenwire.cli.batch import translate
from tokenwire.client._requests import generate_request
from tokenwire.errors import SetupError

ROWS = [
    {"id": "007", "prompt": 'Say "hi", then; stop', "completion": "hi"},
    {"id": "q2", "prompt": ' Jürgen asks:\n\n{"a": 1}\n# why?'},
    {"id": "q3", "prompt": "text", "completion": "1,5"},
]
HEADER = list(ROWS[0])
CELLS = [[row.get(name, "") for name in HEADER] for row in ROWS]


def as_csv(*rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    data = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows) if isinstance(rows, list) else pyarrow.table(rows), data)
    return data.getvalue()


CLEAN = as_csv(HEADER, *CELLS)


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with open_dataset(str(tmp_path / name), options.get("prompt_column")) as dataset:
            return list(Rows(dataset, {}, translate, RowOptions(**options)))

    return read


def essence(rows):
    return [(row.id, row.requests, row.kept, row.failure) for row in rows]


def prompts(rows):
    return [row.failure.message if row.failure else row.requests[0].prompt for row in rows]


SAVED = {
    "clean": CLEAN,
    "semicolons": as_csv(HEADER, *CELLS, delimiter=";"),
    "tabs": as_csv(HEADER, *CELLS, delimiter="\t"),
    "pipes": as_csv(HEADER, *CELLS, delimiter="|"),
    "all quoted": as_csv(HEADER, *CELLS, quoting=csv.QUOTE_ALL),
    "spaces after commas": as_csv(HEADER, *CELLS, quoting=csv.QUOTE_ALL, delimiter="|").replace("|", ", "),
    "excel": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "excel's unicode text": as_csv(HEADER, *CELLS, delimiter="\t").encode("utf-16"),
    "a sep line": "sep=;\n" + as_csv(HEADER, *CELLS, delimiter=";"),
    "another case": as_csv(["ID", "Prompt ", "COMPLETION"], *CELLS),
    "titles": "My test set,,\nExported,2026,v2\n,,\n" + CLEAN,
    "a title that is a column's name": "Prompt\n" + CLEAN,
    "empty rows": "\n" + as_csv(HEADER, [], CELLS[0], ["", " ", ""], *CELLS[1:], []),
    "empty columns": as_csv(*(["", *row, "", ""] for row in (HEADER, *CELLS))),
    "pandas' index": as_csv(["", *HEADER], *([at, *row] for at, row in enumerate(CELLS))),
    "joined files": as_csv(HEADER, CELLS[0]) + "\ufeff" + as_csv(HEADER, *CELLS[1:]) + "\x1a",
    "a fence": f"```csv\n{CLEAN}```\n",
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", ["data.csv", "no-suffix"])
@pytest.mark.parametrize("how", SAVED)
def test_files_as_spreadsheets_save_them(read, how, name):
    expected, rows = read(json.dumps(ROWS), "data.json"), read(SAVED[how], name)
    assert essence(rows) == essence(expected)
    assert [row.digest for row in rows] == [row.digest for row in expected]  # so a run resumes from any of them


@settings(deadline=None, max_examples=60)
@given(
    texts=st.lists(st.text(',;\t|"\n {}[#aé\\').filter(str.strip), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t"),
    has_ids=st.booleans(),
)
def test_whatever_csv_writes_reads_back(tmp_path_factory, texts, delimiter, has_ids):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(as_csv(*([text, "id"][: 1 + has_ids] for text in ("prompt", *texts)), delimiter=delimiter))
    with open_dataset(str(path)) as dataset:
        assert [record.value["prompt"] for record in dataset] == texts


def test_a_single_column_needs_no_quotes(read):
    long = "x" * 200_000
    assert prompts(read(f'prompt\nOne, two; three\n"Four, five"\n{long}')) == ["One, two; three", "Four, five", long]


def test_json_keeps_its_meaning_under_a_tables_name(read):
    assert prompts(read('{"prompt": "a,b"}\n')) == ["a,b"]


def test_a_bad_row_spoils_only_itself(read):
    rows = read(b'input,prompt\na,"two\nlines"\nb,Hello, world\nc,\nd,caf\xe9\ne,last')
    assert [row.place for row in rows] == ["line 2", "line 4", "line 5", "line 6", "line 7"]
    assert {row.failure.code for row in rows[1:4]} == {"invalid_row"}
    for found, words in zip(prompts(rows), ["two\nlines", "more cells", "is empty", "UTF-8", "last"], strict=True):
        assert words in found


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("question,kind\nHi,text\nHo,code\n", {}, "--prompt-column.*question,kind"),
        ("Only prompts\nwith no header\n", {}, "add a header"),
        (CLEAN, {"prompt_column": "question"}, "named question.*id,prompt"),
        (CLEAN, {"id_column": "key"}, "--id-column.*'key'.*id, prompt"),
        ('id,prompt\n1,fine\n2,"never closed\n3,lost\n', {}, "starts on line 3"),
        ("prompt,Prompt\na,b\n", {}, "'prompt' twice"),
        (as_parquet(ROWS), {"prompt_column": "question"}, "--prompt-column.*id, prompt"),
        (as_parquet(ROWS)[:-30], {}, "as Parquet"),
        (b"PK\x03\x04", {}, "spreadsheet.*CSV"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, content, options, words):
    with pytest.raises(SetupError, match=words):
        read(content, **options)


@pytest.mark.parametrize("write", [json.dumps, as_parquet, lambda rows: as_csv(rows[0], rows[0].values())])
def test_columns_are_chosen_by_name_in_every_format(read, write):
    content = write([{"id": "1", "Key": "k", "instruction": "no", "My question": "Hi", "system": "Be brief"}])
    options = {"prompt_column": "my Question", "id_column": "KEY"}
    [row] = read(content, "data", **options)
    assert (row.id, row.requests, row.unused) == ("k", [generate_request("Hi", {})], ["instruction", "id", "system"])
    [row] = read(content, "data", as_chat=True, **options)
    turns = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    assert row.requests == [generate_request(turns, {})]


def test_conversations_are_nested_columns_or_json_in_cells(read):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    expected = essence(read(json.dumps({"messages": turns}), "data.json"))
    assert essence(read(as_parquet([{"messages": turns}]), "data.parquet")) == expected
    assert essence(read(as_csv(["messages"], [json.dumps(turns)]))) == expected
    assert essence(read(as_csv(["instruction", "input", "output"], ["Hi", "", "Ho"]))) == expected


def test_parquet_types_that_json_lacks(read):
    columns = {"id": pyarrow.array([1, 2, 3], pyarrow.timestamp("ns")), "prompt": ["é".encode(), b"\xe9", None]}
    rows = read(as_parquet(columns), "data.parquet")
    assert (rows[0].id, prompts(rows)[0]) == ("1970-01-01 00:00:00.000000001", "é")
    assert [bool(row.failure) for row in rows] == [False, True, True]


def test_a_large_row_group_is_not_held_in_memory(tmp_path):
    path = tmp_path / "large.parquet"
    parquet.write_table(pyarrow.table({"prompt": [os.urandom(500).hex() for _ in range(40_000)]}), path)
    with open_dataset(str(path)) as dataset:
        assert max(pyarrow.total_allocated_bytes() for _ in dataset) < path.stat().st_size / 4


def test_a_folder_is_read_as_tables_only_if_it_has_no_json(tmp_path):
    def found():
        with open_dataset(str(tmp_path)) as dataset:
            return [record.value["prompt"] for record in dataset]

    (tmp_path / "a.parquet").write_bytes(as_parquet([{"prompt": "a"}]))
    (tmp_path / "b.CSV").write_text("prompt\nb")
    assert found() == ["a", "b"]
    write_lines(tmp_path / "c.jsonl", [{"prompt": "c"}])
    assert found() == ["c"]


@pytest.mark.parametrize("write", [as_parquet, lambda rows: as_csv(rows[0], *map(dict.values, rows)).encode()])
def test_a_run_over_a_table_resumes(tokenwire, server, backend, tmp_path, write):
    source, output = tmp_path / "in", tmp_path / "out.jsonl"
    source.write_bytes(write([{"key": f"k{at}", "question": f"Q{at}?", "hint": "h"} for at in range(6)]))
    words = ["batch", "-i", source, "-o", output, "--server", server.address, "--seed", 1, "--max-tokens", 3]
    assert "--prompt-column" in tokenwire(*words).err
    words += ["--prompt-column", "question", "--id-column", "key"]
    assert tokenwire(*words).code == 0
    whole = output.read_bytes()
    assert [line["id"] for line in read_lines(output)] == [f"k{at}" for at in range(6)]
    output.write_bytes(b"".join(whole.splitlines(keepends=True)[:4]))
    assert '--prompt-column was "question" and is now "hint"' in tokenwire(*words, "--prompt-column", "hint").err
    backend.submits.clear()
    assert (tokenwire(*words).code, output.read_bytes(), len(backend.submits)) == (0, whole, 2)
