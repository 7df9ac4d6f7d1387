"""Finds out from a config alone whether the fallback computes what the module does, and what the module is made of.

The module runs twice on stand-in weights. First a sequence goes through its own forward pass. Then the same tokens go
through as a step would take them, but in reverse and among another sequence's. The logits agree only if nothing but our
attention carries information between tokens, and nothing but `position_ids` tells a token's place.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenwire_backend.models.fallback.attention import PROBE, AttentionCall, handling_attention, register_attention
from tokenwire_backend.models.fallback.experts import ExpertStack
from tokenwire_backend.models.fallback.module import (
    SplitModule,
    Unsupported,
    attention_implementation,
    own_logits,
    stored_tensors,
)
from tokenwire_backend.models.fallback.stand_ins import StandInWeights
from tokenwire_backend.weights.specs import MatrixKind

_LENGTH = 5
_OTHER_LENGTH = 2
_TOLERANCE = 1e-3
# Arguments of the interface that do not change its result.
_HARMLESS = ("dropout", "position_ids", "use_cache", "output_attentions", "output_hidden_states", "return_dict")
_FEATURES = {"position_bias": "a position bias", "indices": "a sparse indexer"}


class MatrixUse(NamedTuple):
    kind: MatrixKind
    shape: tuple[int, int]  # [out, in]
    transposed: bool  # the module holds it as [in, out]


@dataclass(frozen=True)
class Anatomy:
    """The parts of a module that text goes through, by their names in it."""

    backbone: str  # it returns the hidden states
    output_class: type  # of the backbone
    decoder: str  # the text model, which in a multimodal module is inside the backbone
    hidden_size: int
    vocab_size: int
    attention: tuple[AttentionCall, ...]
    matrices: dict[str, MatrixUse]  # the weights that our kernels can take
    experts: dict[str, ExpertStack]
    tensors: dict[str, tuple[int, ...]]  # those that torch computes with
    unused: tuple[str, ...]  # such as a vision tower's
    ties: dict[str, str]  # from a weight to the one that it equals


def probe(module: Any, vocab_size: int, max_positions: int) -> Anatomy:
    """`module` has no weights, and keeps the stand-ins."""
    register_attention()
    stand_ins = StandInWeights(module)
    outputs = _record_outputs(module)
    length = min(_LENGTH, max_positions)
    token_ids = (vocab_size // 3 + 7 * torch.arange(length + _OTHER_LENGTH)) % vocab_size
    positions = torch.cat([torch.arange(length), torch.arange(_OTHER_LENGTH)])
    attention = _PlainAttention(module, positions.flip(0), torch.arange(len(positions)) < _OTHER_LENGTH, max_positions)
    with _one_thread(), stand_ins:
        expected = own_logits(module, token_ids[:length])
        if not outputs:
            raise Unsupported("it has no backbone that returns hidden states")
        decoder, (backbone, output_class) = outputs[0][0], outputs[-1]
        split = SplitModule(module, backbone, output_class)
        with attention_implementation(module, PROBE), handling_attention(attention.attend, attention.mask):
            # With a padding mask, transformers does not fold these odd positions into the mask's function.
            hidden = split.hidden_states(token_ids.flip(0), positions.flip(0), torch.ones(1, len(positions)))
        logits = split.logits(hidden).flip(0)[:length]
    if not attention.calls:
        raise Unsupported("its attention does not go through transformers' AttentionInterface")
    if not (logits - expected).norm() <= _TOLERANCE * expected.norm():
        raise Unsupported(
            "its tokens depend on each other or on their order in a way that paged attention does not cover"
        )

    matrices, tensors, unused = _sort_weights(module, stand_ins, backbone)
    return Anatomy(
        backbone=backbone,
        output_class=output_class,
        decoder=decoder,
        hidden_size=hidden.shape[-1],
        vocab_size=logits.shape[-1],
        attention=tuple(attention.calls),
        matrices=matrices,
        experts=stand_ins.experts,
        tensors=tensors,
        unused=tuple(unused),
        ties=dict(module.all_tied_weights_keys),
    )


@contextmanager
def _one_thread() -> Iterator[None]:
    """On a busy machine, waiting for other threads would take far longer than the probe's small ops."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _record_outputs(module: Any) -> list[tuple[str, type]]:
    """The list fills with each inner model that returns hidden states, and its output's class, as they return."""
    from transformers import PreTrainedModel

    outputs: list[tuple[str, type]] = []

    def record(name: str, _module: object, _inputs: object, output: object) -> None:
        if hasattr(output, "last_hidden_state"):
            outputs.append((name, type(output)))

    for name, each in module.named_modules():
        if name and isinstance(each, PreTrainedModel):
            each.register_forward_hook(partial(record, name))
    return outputs


def _sort_weights(
    module: Any, stand_ins: StandInWeights, backbone: str
) -> tuple[dict[str, MatrixUse], dict[str, tuple[int, ...]], list[str]]:
    matrices: dict[str, MatrixUse] = {}
    tensors, unused = {}, []
    stacked = {f"{name}.{each}" for name, stack in stand_ins.experts.items() for each in stack.parameters}
    for name, tensor in stored_tensors(module).items():
        uses, owner = stand_ins.uses(name), name.removesuffix(".weight")
        if name in stacked:
            continue
        if not uses:
            unused.append(name)
        elif not tensor.is_floating_point():
            raise Unsupported(f"its checkpoint holds a table of integers, {name}")
        elif "other" in uses or uses == {"metadata"} or owner == name or tensor.ndim != 2:
            tensors[name] = tuple(tensor.shape)
        else:
            kind: MatrixKind = "embedding" if "embedding" in uses else "linear"
            if not name.startswith(f"{backbone}."):
                kind = "head"
            elif owner.endswith((".gate", "shared_expert_gate")) or "router" in owner:
                kind = "replicated"
            transposed = "transposed" in uses
            matrices[name] = MatrixUse(kind, (tensor.shape[transposed], tensor.shape[not transposed]), transposed)
    return matrices, tensors, unused


class _PlainAttention:
    """What our kernels compute, in plain torch. It refuses a call that asks for more."""

    def __init__(self, module: Any, positions: Tensor, sequences: Tensor, max_positions: int) -> None:
        self.calls: list[AttentionCall] = []
        self._names = {id(each): name for name, each in (*module.named_modules(), *module.named_parameters())}
        self._distance = (positions[:, None] - positions).masked_fill(sequences[:, None] != sequences, -1)
        self._max_positions = max_positions
        self._masks: list[tuple[Tensor, Callable[[], int]]] = []

    def mask(self, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: object) -> Tensor:
        """A placeholder, which `attend` knows again. A module may ask for masks that no layer uses."""
        placeholder = torch.zeros(1, 1, *self._distance.shape)
        self._masks.append((placeholder, partial(self._window_of, mask_function, local_size or 0)))
        return placeholder

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
    ) -> Tensor:
        sinks = options.get("s_aux")
        call = self._read_call(module, query, key, value, attention_mask, options)
        self.calls.append(call)
        key, value = (each.repeat_interleave(call.num_heads // call.num_kv_heads, 1) for each in (key, value))
        scores = query @ key.mT * call.scale
        if call.soft_cap:
            scores = call.soft_cap * torch.tanh(scores / call.soft_cap)
        scores = scores.masked_fill(~_visible(self._distance, call.window), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
        weights = scores.softmax(-1)[..., : len(self._distance)]
        return (weights @ value).transpose(1, 2).contiguous()

    def _read_call(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
    ) -> AttentionCall:
        scale, soft_cap = options.pop("scaling", None), options.pop("softcap", None)
        window, is_causal = options.pop("sliding_window", None), options.pop("is_causal", None)
        sinks = options.pop("s_aux", None)
        if sinks is not None and (id(sinks) not in self._names or sinks.shape != query.shape[1:2]):
            raise Unsupported("its attention sinks are not one stored number for each head")
        for name, given in options.items():
            if name not in _HARMLESS and given is not None and given is not False:
                raise Unsupported(f"its attention takes {_FEATURES.get(name, 'an argument')} ({name}) that ours lacks")
        if any((each.shape[0], each.shape[2]) != (1, len(self._distance)) for each in (query, key, value)):
            raise Unsupported("its attention has other keys than one for each token")
        if mask is not None:
            # transformers' own attention goes by the mask, whatever `sliding_window` says.
            read_window = next((read for placeholder, read in self._masks if placeholder is mask), None)
            if read_window is None or mask.any():
                raise Unsupported("it computes its own attention mask or bias, as ALiBi and sparse attention do")
            window = read_window()
        elif not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            raise Unsupported("its attention is not causal")
        return AttentionCall(
            module=self._names[id(module)],
            num_heads=query.shape[1],
            num_kv_heads=key.shape[1],
            key_size=key.shape[-1],
            value_size=value.shape[-1],
            scale=query.shape[-1] ** -0.5 if scale is None else float(scale),
            window=window or 0,
            soft_cap=float(soft_cap or 0),
            sinks=None if sinks is None else self._names[id(sinks)],
        )

    def _window_of(self, mask_function: Callable[..., Tensor], window: int) -> int:
        """Tries the mask at the start, around the window's edge and at the end of the context."""
        edges = torch.tensor([0, window, 2 * window, self._max_positions - 1])
        points = (edges[:, None] + torch.arange(-2, 3)).flatten().clamp(0, self._max_positions - 1)
        zero = torch.tensor(0)
        try:
            visible = mask_function(zero, zero, points[:, None], points[None])
        except IndexError:  # it looks up which of the probe's tokens are of an image
            points = torch.arange(len(self._distance))
            visible = mask_function(zero, zero, points[:, None], points[None])
        distance = points[:, None] - points
        visible = visible.expand(distance.shape)
        if visible[distance < 0].any():
            raise Unsupported("its attention is not causal, as in an encoder")
        if not torch.equal(visible, _visible(distance, window)):
            raise Unsupported("its attention mask is neither causal nor a sliding window")
        return window


def _visible(distance: Tensor, window: int) -> Tensor:
    return (distance >= 0) & (distance < window) if window else distance >= 0
