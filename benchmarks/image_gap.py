"""A stream's longest gap while SmolVLM takes in another request's image: `python -m benchmarks.image_gap`."""

import argparse
import base64
import io
import itertools
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from PIL import Image

from tests.support.processes import serve
from tokenwire.client import Client

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def new_image_chat() -> list[dict[str, Any]]:
    """A photograph's size, and noise, so that no cache has it."""
    Image.effect_noise((1600, 1200), 64).save(file := io.BytesIO(), "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def measure(client: Client) -> dict[str, float]:
    """The image's request starts after the stream's 50th token. The gaps cover its encoding and its prefill."""
    chat, times, request = new_image_chat(), [], None
    stream = client.stream("Once upon a time", max_tokens=6000, ignore_eos=True, return_token_ids=True)
    with stream, ThreadPoolExecutor(1) as pool:
        for _ in stream:
            times.append(time.perf_counter())
            if len(times) == 50:
                request = pool.submit(client.generate, chat, max_tokens=1)
            if request and request.done():
                break
    if not request or not request.result():
        raise SystemExit("the stream ended before the image was sent")
    gaps = [1e3 * (later - earlier) for earlier, later in itertools.pairwise(times)]
    return {
        "median_gap_alone_ms": round(statistics.median(gaps[:49])),
        "median_gap_ms": round(statistics.median(gaps[49:])),
        "longest_gap_ms": round(max(gaps[49:])),
        "image_seconds": round(times[-1] - times[49], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--repeats", type=int, default=2)
    arguments, flags = parser.parse_known_args()
    with serve(MODEL, *flags) as server, Client(server.address) as client:
        for _ in range(arguments.repeats):
            print(json.dumps(measure(client)), flush=True)


if __name__ == "__main__":
    main()
