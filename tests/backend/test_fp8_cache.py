"""--kv-cache-dtype fp8, against transformers with its keys and values rounded the same way."""

import pytest
import torch
from transformers import DynamicCache

from tests.support.engines import request, run
from tests.support.stepping import oracle_model, some_tokens
from tokenwire_backend.build import build_backend
from tokenwire_backend.options import EngineOptions


class RoundingCache(DynamicCache):
    def update(self, keys, values, *others, **keywords):
        return super().update(*(each.to(torch.float8_e4m3fn).float() for each in (keys, values)), *others, **keywords)


def build(model, **flags):
    return build_backend(EngineOptions(model=str(model), threads=1, device="cpu", **flags))


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_logprobs_are_those_of_rounded_keys_and_values(tiny, kernels):
    prompt, oracle = some_tokens(21), oracle_model(tiny)
    engine = build(tiny, kv_cache_dtype="fp8", kernels=kernels).engine
    [result] = run(engine, request(0, prompt, 12, logprobs=0, ignore_eos=True))
    actual = torch.tensor([entry.logprob for entry in result.logprobs])

    def distance(cache):
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + result.tokens[:-1]]), cache=cache).logits[0, 20:]
        return (logits.log_softmax(-1)[range(12), result.tokens] - actual).abs().mean()

    assert distance(RoundingCache()) < 1e-4 < distance(DynamicCache()) / 10


def test_the_same_memory_holds_twice_the_tokens_under_another_digest(tiny):
    wide, narrow, alias = (
        build(tiny, dtype="bfloat16", kv_cache_memory_bytes=1 << 18, kv_cache_dtype=name)
        for name in ("auto", "fp8", "fp8_e4m3")
    )
    assert narrow.worker.num_blocks == 2 * wide.worker.num_blocks
    assert sum(cache.keys.nbytes + cache.values.nbytes for cache in narrow.worker.runner.caches) == 1 << 18
    assert wide.digest != narrow.digest == alias.digest
