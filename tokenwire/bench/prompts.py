"""Supplies of prompts, as requests that hold nothing but their input."""

import itertools
import random
from collections.abc import Iterator, Sequence

from tokenwire.batch.rows import Rows
from tokenwire.batch.summary import RowCounts, count_of, say
from tokenwire.bench.options import BenchOptions
from tokenwire.bench.trace import Trace
from tokenwire.client._requests import generate_request
from tokenwire.errors import SetupError
from tokenwire.v1 import inference_pb2 as pb

# Common enough to be one token each in any vocabulary that knows English.
_WORDS = """time year people way day man thing woman life child world school state family student group country problem
hand part place case week company system program question work number night point home water room mother area money
story fact month lot right study book eye job word business issue side kind head house service friend father power hour
game line end member law car city name team minute idea body back face level office door health person art war party
result change morning reason girl moment air teacher force""".split()  # noqa: SIM905


def synthetic(options: BenchOptions, ids: Sequence[int], rng: random.Random) -> Iterator[pb.GenerateRequest]:
    """`ids` are the tokens to draw from."""
    own, shared = options.input_len or 128, options.prefix_len or 0
    if options.prompt_form in (None, "ids"):
        prefix = rng.choices(ids, k=shared)
        # Distinct first tokens make prompts diverge at once, so that they share only the prefix.
        for first in itertools.cycle(rng.sample(ids, len(ids))):
            yield generate_request([*prefix, first, *rng.choices(ids, k=own - 1)], {})
    opening = rng.choices(_WORDS, k=shared)
    while True:
        yield _of_words([*opening, *rng.choices(_WORDS, k=own)], options)


def from_trace(trace: Trace, options: BenchOptions, ids: Sequence[int], seed: str) -> Iterator[pb.GenerateRequest]:
    if options.prompt_form in (None, "ids"):
        return (generate_request(prompt, {}) for prompt in trace.prompts(ids, seed))
    return (_of_words(words, options) for words in trace.prompts(_WORDS, seed))


def _of_words(words: list[str], options: BenchOptions) -> pb.GenerateRequest:
    text = " ".join(words)
    return generate_request(text if options.prompt_form == "text" else [{"role": "user", "content": text}], {})


def from_rows(rows: Rows, wanted: int) -> Iterator[pb.GenerateRequest]:
    """The first usable rows, repeated if there are too few. A last assistant turn is left out, as in `batch`."""
    found: list[pb.GenerateRequest] = []
    skipped = RowCounts()
    for row in rows:
        if row.failure:
            skipped.add_failure(row.failure, row.index, row.place)
        for request in row.requests:
            if not isinstance(request, pb.GenerateRequest):
                skipped.add("embeddings are not benchmarked", row.index, row.place)
            elif kind := request.WhichOneof("input"):
                found.append(pb.GenerateRequest(**{kind: getattr(request, kind)}))
        if len(found) >= wanted:
            break
    if skipped.total:
        say("\n".join([f"Left out of {rows.name}:", *skipped.lines()]))
    if not found:
        raise SetupError(f"{rows.name} has no usable row")
    if len(found) < wanted:
        say(f"{rows.name} has only {count_of(len(found), 'prompt')}: they repeat, so a prefix cache may answer them.")
    return itertools.cycle(found)
