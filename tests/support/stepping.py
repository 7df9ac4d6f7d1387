"""Steps a model by hand, with no engine, and gets the same numbers from transformers."""

import random

import torch

from tokenwire_backend.models import build_model, build_share, load_weights, read_config
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_backend.weights.adapter_weights import LoraCapacity
from tokenwire_backend.weights.adapters import read_adapters
from tokenwire_backend.weights.loaded_adapter import load_adapter
from tokenwire_kernels.ops import TokenBatch
from tokenwire_kernels.quantize import dequantize, quantize
from tokenwire_kernels.reference import ReferenceKernels

BLOCK = 16


def some_tokens(count, seed=0, vocab_size=256):
    rng = random.Random(seed)
    return [rng.randrange(3, vocab_size) for _ in range(count)]


def oracle_model(folder, adapter=None, *, int8=False, ranks=1):
    """With `int8`, the weights are rounded as that many ranks would round them."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if int8:
        _round_to_int8(model, ranks)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    return model.eval()


def _round_to_int8(model, ranks):
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not name.endswith(("mlp.gate.weight", "wpe.weight")):
            weight = parameter.data.T if ".c_" in name else parameter.data  # GPT-2 stores [in, out]
            by_columns = any(part in name for part in ("o_proj", "down_proj", "c_proj"))
            for share in weight.chunk(ranks if by_columns else 1, dim=-1):
                share.copy_(dequantize(*quantize(share)))


def oracle_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def assert_greedy(model, prompt, output):
    """Each token must be the oracle's best, or tie with it within rounding."""
    assert len(output) > 0
    logits = oracle_logits(model, [*prompt, *output])[len(prompt) - 1 : -1]
    assert (logits.amax(-1) - logits[range(len(output)), list(output)]).max() < 1e-3


def adapters_for(folder, entries):
    """Reads NAME=PATH entries against the model in `folder`."""
    return read_adapters(entries, build_model(read_config(folder)).weight_map)


class Stepper:
    """A model and a cache with room for a few sequences, which are known by their index."""

    def __init__(
        self,
        folder,
        kernels=None,
        group=None,
        *,
        dtype=torch.float32,
        int8=False,
        quantization=None,
        loras=(),
        length=128,
        dummy=False,
        whole_experts=False,
    ):
        self.kernels = kernels or ReferenceKernels(torch.device("cpu"))
        group = group or TensorParallelGroup()
        layout = EngineOptions(tensor_parallel_size=group.size, enable_expert_parallel=whole_experts)
        self.model = build_share(read_config(folder), layout, 0, group.rank)
        adapters = adapters_for(folder, [f"{index}={path}" for index, path in enumerate(loras)])
        load_weights(
            self.model,
            None if dummy else folder,
            self.kernels,
            group,
            dtype=dtype,
            quantization="int8" if int8 else quantization,
            lora=LoraCapacity(len(adapters), adapters),
            max_tokens=4 * length,
            max_model_len=length,
            reserve=lambda size: setattr(self, "reserved", size),
        )
        for slot, adapter in enumerate(adapters):
            self.model.store.write_adapter(slot, load_adapter(adapter))
        blocks = 4 * -(-length // BLOCK)
        self.num_groups = len(self.model.cache_windows)
        generator = torch.Generator().manual_seed(0)
        self.table = torch.randperm(blocks * self.num_groups, generator=generator).view(4 * self.num_groups, -1)
        self.table *= torch.tensor(self.model.layer_groups.scales).repeat_interleave(4)[:, None]
        self.caches = self.model.new_caches(blocks, BLOCK, dtype, num_states=4)

    def batch(self, chunks, rows=None, adapters=None):
        """`chunks` holds each sequence's (first position, tokens). By default every row is an output."""
        owners = [(s, start + i) for s, (start, tokens) in enumerate(chunks) for i in range(len(tokens))]
        lengths = [len(tokens) for _, tokens in chunks]

        def ints(values):
            return torch.as_tensor(values, dtype=torch.int32, device=self.kernels.device)

        (slots, table_rows), *other_groups = [
            (
                ints([int(self.table[first + s, p // BLOCK]) * BLOCK + p % BLOCK for s, p in owners]),
                ints([first + s for s in range(len(chunks))]),
            )
            for first in range(0, 4 * self.num_groups, 4)
        ]
        return TokenBatch(
            token_ids=ints([token for _, tokens in chunks for token in tokens]),
            positions=ints([position for _, position in owners]),
            slots=slots,
            adapters=ints([adapters[s] if adapters else -1 for s, _ in owners]),
            query_starts=ints([sum(lengths[:s]) for s in range(len(chunks) + 1)]),
            context_lens=ints([start + len(tokens) for start, tokens in chunks]),
            table_rows=table_rows,
            other_groups=tuple(other_groups),
            block_table=ints(self.table),
            output_rows=ints(list(range(len(owners)) if rows is None else rows)),
            max_query_len=max(lengths),
            state_sources=ints([s if start else -1 for s, (start, _) in enumerate(chunks)]),
            state_targets=ints([s if p + 1 == chunks[s][0] + lengths[s] else -1 for s, p in owners]),
        )

    def step(self, chunks, rows=None, adapters=None, *, recorded=False):
        """The logits of the output rows."""
        batch = self.batch(chunks, rows, adapters)
        count = len(batch.output_rows)
        logits = torch.zeros(count, self.model.vocab_size, device=self.kernels.device)

        slots = batch.adapters[batch.output_rows].tolist()

        def run():
            self.model.run(batch, self.caches, self.model.store.slots_with_copies)
            if count:
                self.model.compute_logits(logits, self.model.hidden[:count], slots)

        ((recorded and self.kernels.record(run)) or run)()
        return logits.cpu()

    def logits(self, sequences, adapters=None, *, decoded=2, **options):
        """Every token's logits, by sequence: all are prefilled in one batch, and their last tokens decoded."""
        prompts = [(0, tokens[:-decoded]) for tokens in sequences]
        rows = list(self.step(prompts, None, adapters, **options).split([len(tokens) for _, tokens in prompts]))
        for back in range(decoded, 0, -1):
            step = self.step([(len(each) - back, [each[-back]]) for each in sequences], None, adapters, **options)
            rows = [torch.cat([before, row[None]]) for before, row in zip(rows, step, strict=True)]
        return rows
