import gzip
import json
import operator
import re

import pytest

from tests.support.commands import write_lines
from tests.support.fake_backend import FakeBackend
from tests.support.processes import frontend
from tokenwire.bench import report
from tokenwire.bench.load import RunResult, run_load
from tokenwire.bench.options import LoadPattern
from tokenwire.bench.targets import RequestResult
from tokenwire.bench.trace import Trace
from tokenwire.bench.trace_file import TraceRow, read_trace
from tokenwire.errors import SetupError

MOONCAKE = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 40, "hash_ids": [0, 1, 2]},
    {"timestamp": 1250, "input_length": 1024, "output_length": 16, "hash_ids": [0, 3]},
    {"timestamp": 1500, "input_length": 2000, "output_length": 2, "hash_ids": [0, 1, 4, 5]},
]
JSON_LINES = [json.dumps(row) for row in MOONCAKE]
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
CSV_LINES = ["2024-02-29 23:59:59.5000000,300,20", "2024-03-01 00:00:00.2500000,1200,7", "2024-03-01 00:00:02,45,0"]
AZURE = "\n".join([HEADER, *CSV_LINES, ""])


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n"),
        AZURE.replace(",", "\t").encode("utf-16"),
        AZURE.replace(",", ";").replace(".", ","),
        AZURE.replace(",", ", ").lower(),
        AZURE.replace("Tokens", " tokens").replace("1200", '"1,200"').replace(",300", ",300.0"),
        "Conversations, February\n\n" + AZURE.replace(",45", ",4.50E+01").replace("\n", "\n,,\n\n"),
        "\n".join([HEADER, *CSV_LINES[::-1]]),
        re.sub(r" ([\d:.]+)", r"T\1+00:00", AZURE),
        gzip.compress(AZURE.encode(), mtime=0),
    ],
    ids=range(10),
)
def test_an_azure_trace_however_it_was_saved(tmp_path, content):
    expected = [TraceRow(0, 300, 20, ()), TraceRow(0.75, 1200, 7, ()), TraceRow(2.5, 45, 1, ())]
    assert read_trace(saved(tmp_path, "trace.csv", content)) == expected
    assert read_trace(saved(tmp_path, "trace.csv", content), 2) == expected[:2]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(JSON_LINES),
        "\ufeff" + "\r\n\r\n".join(JSON_LINES[::-1]),
        "# Conversations\n" + "\n".join(JSON_LINES).upper(),
        json.dumps(MOONCAKE, indent=2),
        re.sub(r"(\d+)", r'"\1"', "\n".join(JSON_LINES)),
    ],
    ids=range(5),
)
def test_a_mooncake_trace_however_it_was_saved(tmp_path, content):
    assert read_trace(saved(tmp_path, "trace.jsonl", content)) == [
        TraceRow(0, 1100, 40, (0, 1, 2)),
        TraceRow(0.25, 1024, 16, (0, 3)),
        TraceRow(0.5, 2000, 2, (0, 1, 4, 5)),
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "has no requests"),
        ("time,in,out\n1,2,3", "no header with the column ContextTokens.*starts with 'time,in,out"),
        (AZURE.replace("1200", "1.200"), "line 3: ContextTokens must be a whole number.*'1.200'"),
        (AZURE.replace(",20\n", ",\n"), "line 2: GeneratedTokens is missing"),
        (AZURE.replace(",7", ",-7"), "line 3: GeneratedTokens must be"),
        (AZURE.replace("2024-03-01 00:00:02", "03/01/2024 00:00"), "line 4: TIMESTAMP must look like"),
        (AZURE.replace("00:00:02", "00:00:02Z"), "line 4: this row's time has a time zone"),
        (f"{JSON_LINES[0]}\n{JSON_LINES[1][:-9]}", "line 2: the line is not valid JSON"),
        (JSON_LINES[0].replace("1100", "90"), "line 1: an input_length of 90 takes 1 hash_ids.*has 3"),
        (JSON_LINES[0].replace("[0,", "[null,"), "line 1: hash_ids must be a list of whole numbers"),
        (JSON_LINES[0].replace("1000", "NaN"), "line 1: timestamp must be a number"),
        ('{"prompt": "Hi"}', "line 1: timestamp is missing"),
    ],
    ids=range(12),
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(tmp_path, content, words):
    with pytest.raises(SetupError, match=words):
        read_trace(saved(tmp_path, "trace", content))


@pytest.mark.parametrize(("scale", "block"), [(1, 512), (0.1, 51), (2, 1024)])
def test_prompts_share_exactly_the_blocks_whose_ids_are_equal(tmp_path, scale, block):
    trace = Trace(read_trace(str(write_lines(tmp_path / "trace.jsonl", MOONCAKE))), length_scale=scale)
    first, second, third = prompts = list(trace.prompts(range(30_000), "seed"))
    assert [len(each) for each in prompts] == pytest.approx([1100 * scale, 1024 * scale, 2000 * scale], rel=0.01)
    assert [[*map(operator.eq, first, other)].index(False) for other in (second, third)] == [block, 2 * block]
    assert trace.summary()["repeated_share"] == round(3 * block / sum(map(len, prompts)), 4)
    assert next(trace.prompts(range(30_000), "another seed"))[:3] != first[:3]


async def test_requests_leave_at_their_scaled_times_and_a_wait_for_the_cap_counts():
    class Noting:
        async def send(self, request, sample):
            sample.note(has_output=True, ends=True)

    trace = Trace([TraceRow(seconds, 1, 1, ()) for seconds in (0, 1, 1, 3)], time_scale=0.05)
    run = await run_load(Noting(), [None] * 4, LoadPattern(1, None, True), None, 60, arrivals=trace.arrivals())
    assert [sample.start - run.start for sample in run.samples] == pytest.approx([0, 0.05, 0.05, 0.15])
    assert all(sample.arrivals[0] > sample.start - 0.002 for sample in run.samples)


@pytest.fixture(scope="module")
def wide():
    with FakeBackend(vocab_size=32_000) as backend, frontend(backend) as server:
        yield backend, server


@pytest.mark.parametrize("api", ["--server", "--url"])
def test_a_replay_reports_the_hit_rate_of_each_run(tokenwire, wide, tmp_path, api):
    backend, server = wide
    backend.submits.clear()
    ran = tokenwire(
        *("bench", api, server.address if api == "--server" else server.url, "--output", "-"),
        *("--trace", write_lines(tmp_path / "trace.jsonl", MOONCAKE), "--plot", tmp_path / "plot.svg"),
        *("--time-scale", 0.2, "--length-scale", 0.125, "--output-len", 4, "--max-concurrency", 1, 1),
    )
    sent = [(len(each.prompt_token_ids), each.sampling.max_tokens) for each in backend.submits[1:]]
    assert (ran.code, sent) == (0, [(138, 4), (128, 2), (250, 1)] * 2)
    results = json.loads(ran.out)
    assert [run["cache_hit_rate"] for run in results["runs"]] == [round(192 / 516, 4)] * 2
    assert results["workload"]["repeated_share"] == round(192 / 516, 4)
    assert all(run["seconds"] >= 0.1 for run in results["runs"])
    assert "cache hit rate: 37.2% (192 of 516" in ran.err


@pytest.mark.parametrize("form", ["ids", "text", "chat"])
def test_an_azure_trace_in_a_closed_loop_shares_nothing(tokenwire, server, tmp_path, form):
    flags = ["--trace", saved(tmp_path, "trace.csv", AZURE), "--time-scale", 0, "--length-scale", 0.1]
    ran = tokenwire("bench", "--server", server.address, *flags, "--prompt-form", form, "--output", "-")
    [run] = json.loads(ran.out)["runs"]
    assert (run["succeeded"], run["output_tokens"], run["cache_hit_rate"], run["max_concurrency"]) == (3, 4, 0, 8)


@pytest.mark.parametrize("api", ["--server", "--url"])
def test_requests_beyond_the_context_are_announced_with_a_scale_that_fits(tokenwire, wide, tmp_path, api):
    rows = [*MOONCAKE, {"timestamp": 2000, "input_length": 100_000, "output_length": 9, "hash_ids": []}]
    call = ["bench", api, wide[1].address if api == "--server" else wide[1].url, "--time-scale", 0]
    call += ["--trace", write_lines(tmp_path / "trace.jsonl", rows)]
    ran = tokenwire(*call)
    assert ran.code == 1 and "too short for 1 request, first on line 4" in ran.err
    ran = tokenwire(*call, "--length-scale", re.search(r"--length-scale (\S+)", ran.err)[1])
    assert (ran.code, ran.err) == (0, "")


def test_a_server_that_counts_no_cached_tokens_has_no_hit_rate():
    run = RunResult(LoadPattern(1, None), [RequestResult(0, 1, [1], prompt_tokens=9, output_tokens=1)], 0)
    assert report.figures(run)["cache_hit_rate"] is None
    assert "does not tell" in report.table(run, report.figures(run))


def test_a_trace_too_large_for_memory_is_refused():
    with pytest.raises(SetupError, match="lower --num-prompts"):
        Trace([TraceRow(0, 1_000_000, 1, ())] * 251)
