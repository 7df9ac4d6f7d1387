"""Whether one costly request stalls others: `python -m benchmarks.isolation [CASE ...]`.

Beside each costly request run a steady stream and, again and again, a short guided request. The table gives the
stream's longest gap, the short request's slowest answer as a multiple of its median time alone, and how far the
server's processes grew. The last case is a tenant with 60 requests queued, and another tenant's first token.
"""

import argparse
import json
import random
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import psutil

from tests.support.processes import Server, serve
from tokenwire.client import Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 49152
PATIENCE = 20.0  # seconds, after which the costly request is cancelled


def _completion(**fields: Any) -> bytes:
    return json.dumps({"prompt": "Once upon a time", "max_tokens": 16} | fields).encode()


def _tokens(count: int) -> list[int]:
    return random.choices(range(1000, VOCAB_SIZE), k=count)


def _long_words() -> list[str]:
    return ["".join(random.choices("abcdefghijklmnopqrstuvwxyz0123456789", k=250)) for _ in range(1024)]


def _chained_rules() -> str:
    return "start: r0\n" + "".join(f'r{n}: r{n + 1} | "a{n}" r{n + 1}\n' for n in range(2000)) + 'r2000: "end"'


def _optional_properties() -> dict[str, Any]:
    return {"type": "object", "properties": {f"property_{n}": {"type": "string"} for n in range(600)}}


def _conversations() -> bytes:
    messages = [[{"role": "user", "content": f"What is {n} and {n}?"}] for n in range(2048)]
    return json.dumps({"messages": messages, "max_tokens": 1}).encode()


CASES: dict[str, Callable[[], bytes]] = {
    "choices": lambda: _completion(n=128),  # what the next two would cost with no biases or bad words
    "biases": lambda: _completion(n=128, logit_bias=dict.fromkeys(range(VOCAB_SIZE), 0.5)),
    "bad-words": lambda: _completion(n=128, bad_words=_long_words()),
    "chained-rules": lambda: _completion(n=4, structured_outputs={"grammar": _chained_rules()}),
    "ambiguous-grammar": lambda: _completion(
        max_tokens=400, min_tokens=400, structured_outputs={"grammar": "start: s\ns: s s | /[a-z ]/"}
    ),
    "wide-schema": lambda: _completion(structured_outputs={"json": _optional_properties()}),
    "nested-regex": lambda: _completion(structured_outputs={"regex": r"(\w{1,30}\s?){1,200}"}),
    "messages": lambda: json.dumps({"messages": [{"role": "user", "content": ""}] * 900_000}).encode(),
    "conversations": _conversations,
    "huge-bias": lambda: _completion(logit_bias=dict.fromkeys(range(2_000_000), 1)),
    "metadata": lambda: b'{"prompt": "Hi", "metadata": [' + b"{}," * 10_000_000 + b"{}]}",
    "prompt-logprobs": lambda: _completion(prompt=_tokens(2000), prompt_logprobs=20, max_tokens=1),
    "long-prompt": lambda: _completion(prompt=_tokens(7000), max_tokens=1),
}


def _short_request(client: Client) -> float:
    started = time.perf_counter()
    client.generate("Is the sky blue? Answer:", structured_outputs={"choice": ["yes", "no"]}, temperature=0)
    return time.perf_counter() - started


def _resident_mib(server: Server) -> float:
    parent = psutil.Process(server.process.pid)
    return sum(each.memory_info().rss for each in (parent, *parent.children(recursive=True))) / 2**20


def _route_of(body: bytes) -> str:
    if body.startswith(b'{"messages": [['):
        return "/v1/chat/completions/batch"
    return "/v1/chat/completions" if body.startswith(b'{"messages"') else "/v1/completions"


def _send(server: Server, body: bytes) -> str:
    started = time.perf_counter()
    try:
        outcome = str(httpx.post(server.url + _route_of(body), content=body, timeout=PATIENCE).status_code)
    except httpx.TimeoutException:
        outcome = "cancelled"
    return f"{outcome} after {time.perf_counter() - started:.1f} s"


def _beside(server: Server, client: Client, body: bytes, alone: float) -> str:
    done = threading.Event()

    def longest_gap() -> float:
        gaps, last = [0.0], time.perf_counter()
        for _ in stream:
            gaps.append(time.perf_counter() - last)
            last = time.perf_counter()
            if done.is_set():
                break
        return max(gaps)

    def slowest_answer() -> float:
        times = [_short_request(client)]
        while not done.wait(0.1):
            times.append(_short_request(client))
        return max(times)

    before = peak = _resident_mib(server)
    with client.stream("Count:", max_tokens=4000, ignore_eos=True) as stream, ThreadPoolExecutor(3) as threads:
        next(stream)
        gap, slowest = threads.submit(longest_gap), threads.submit(slowest_answer)
        costly = threads.submit(_send, server, body)
        while not costly.done():
            peak = max(peak, _resident_mib(server))
            time.sleep(0.05)
        time.sleep(1)  # whatever a cancelled request leaves behind counts too
        done.set()
        return f"{gap.result():11.2f} {slowest.result() / alone:14.1f} {peak - before:11.0f}  {costly.result()}"


def _behind_a_flood(model: str) -> str:
    def generate(user: str, max_tokens: int = 32) -> float:
        started = time.perf_counter()
        client.generate(_tokens(32), max_tokens=max_tokens, ignore_eos=True, user=user)
        return time.perf_counter() - started

    with serve(model, "--max-num-seqs", 1) as server, Client(server.address) as client, ThreadPoolExecutor(60) as flood:
        one_request = statistics.median(generate("flood") for _ in range(3))
        for _ in range(60):
            flood.submit(generate, "flood")
        waits = []
        for _ in range(5):
            time.sleep(random.uniform(1, 2) * one_request)
            waits.append(generate("other", max_tokens=1))
        return f"the first token came after at most {max(waits) / one_request:.1f} times one request's time"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "tenants"], help=", ".join([*CASES, "tenants"]))
    parser.add_argument("--model", default=MODEL, help=f"one with {VOCAB_SIZE} tokens and a context of 8,192")
    args = parser.parse_args()
    random.seed(0)
    if names := [name for name in args.cases if name != "tenants"]:
        with serve(args.model, "--disable-log-requests") as server, Client(server.address) as client:
            # Filling the cache once makes its pages resident, so that a case's growth is the request's own.
            client.generate(_tokens(16), n=128, max_tokens=100, ignore_eos=True)
            alone = statistics.median(_short_request(client) for _ in range(9))
            print(f"The short request alone: {alone:.3f} s")
            print("case               longest gap  slowest/alone  growth MiB  the costly request")
            for name in names:
                print(f"{name:18} {_beside(server, client, CASES[name](), alone)}", flush=True)
    if "tenants" in args.cases:
        print(f"tenants: {_behind_a_flood(args.model)}")


if __name__ == "__main__":
    main()
