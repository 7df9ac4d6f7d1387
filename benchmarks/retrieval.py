"""Embedding texts of mixed length: `python -m benchmarks.retrieval [--onnx]`.

tokenwire is a real server, called over gRPC. The peers run in this process, and pad batches of 32 sorted by length.
`--onnx` needs the package onnxruntime.
"""

import argparse
import random
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from benchmarks.features import compare
from tests.support.processes import serve
from tokenwire.client import Client

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BATCH = 32

Embed = Callable[[list[str]], object]


def onnx_runtime(peer: SentenceTransformer) -> Embed:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"))

    def embed(texts: list[str]) -> None:
        texts = sorted(texts, key=len)
        for start in range(0, len(texts), BATCH):
            inputs = peer.tokenizer(texts[start : start + BATCH], padding=True, truncation=True, return_tensors="np")
            np.einsum("bth,bt->bh", session.run(None, dict(inputs))[0], inputs["attention_mask"].astype(np.float32))

    return embed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onnx", action="store_true")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=4)
    args = parser.parse_args()
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n") if each.strip()}
    texts, peer = random.Random(0).sample(sorted(paragraphs), args.texts), SentenceTransformer(MODEL, device="cpu")
    lengths = list(map(len, peer.tokenizer(texts, truncation=True)["input_ids"]))
    print(f"{len(texts)} paragraphs of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")

    def rate(embed: Embed) -> Callable[[], float]:
        def measure() -> float:
            time.sleep(0.2)  # the last one's threads stop spinning
            started = time.perf_counter()
            embed(texts)
            return sum(lengths) / (time.perf_counter() - started)

        return measure

    with serve(MODEL) as server, Client(server.address) as client:
        ours = rate(lambda texts: client.embed(texts, truncate_prompt_tokens=-1))
        compare("against sentence-transformers", args.repeats, ours, rate(peer.encode))
        if args.onnx:
            compare("against ONNX Runtime", args.repeats, ours, rate(onnx_runtime(peer)))


if __name__ == "__main__":
    main()
