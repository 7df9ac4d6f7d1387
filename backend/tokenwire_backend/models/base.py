"""What every architecture has in common: the interface that the runtime sizes, loads and runs it through."""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tokenwire_backend.cache.groups import Window, group_layers
from tokenwire_backend.cache.spec import CacheSize, RecurrentStateSpec
from tokenwire_backend.engine.request import Task
from tokenwire_backend.layers import (
    GroupedQueryAttention,
    Layer,
    LMHead,
    PagedAttention,
    PagedLatentAttention,
    RotaryEmbedding,
    Router,
    Scope,
)
from tokenwire_backend.layers.context import NoOutputRows, StepContext, Workspace
from tokenwire_backend.layers.images import StepImages
from tokenwire_backend.models.classifier import Classifier
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.weights.assembly import loaded_bytes
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import WeightMap
from tokenwire_backend.weights.store import WeightStore
from tokenwire_kernels.ops import TokenBatch

# A multimodal checkpoint's other towers, and the heads that some models carry for drafting.
_BESIDE_THE_TEXT_MODEL = (
    r"^(vision_tower|vision_model|visual|audio_tower|embed_vision|embed_audio)\."
    r"|^(multi_modal_projector|mm_projector|connector|mtp|mtp_layers)\."
)


class CausalLM(Layer):
    """A subclass builds its layers in its constructor, and `forward(step)` returns the final hidden states [T, H]."""

    renames: ClassVar[Mapping[str, str]] = {}
    """From a regular expression in a checkpoint's tensor name to what the model calls that part."""
    unused_tensors: str = r"rotary_emb\."
    """A regular expression for tensors that a checkpoint may hold, though the model does not use them."""

    is_encoder: ClassVar[bool] = False

    lm_head: LMHead
    classifier: Classifier | None = None
    num_token_types = 0
    max_positions: int
    needs_every_row = False  # even after the last layer with state; see `StepContext.tokens_mixed`
    quantization: str | None = None  # once loaded: the checkpoint's method, or the one applied at load
    store: WeightStore  # once loaded
    hidden: Tensor  # after `run`, its first R rows are the final states of the batch's output rows

    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        self.config = config
        self.vocab_size = config.vocab_size
        self.tasks: frozenset[Task] = frozenset({"generate", "pool"})

    def add_classifier(self, classifier: Classifier) -> None:
        """The model then generates no more, and loads its output head only if the classifier reads that."""
        self.classifier, self.tasks = classifier, frozenset({"pool"})
        self.lm_head.tied |= not classifier.tokens

    @property
    def weight_map(self) -> WeightMap:
        specs = tuple(spec for layer in self.walk() for spec in layer.weights())
        unused = f"{self.unused_tensors}|{_BESIDE_THE_TEXT_MODEL}"
        return WeightMap(specs, self.renames, unused, (self.lm_head.embedding.spec, self.lm_head.spec))

    def weight_bytes(self, dtype: torch.dtype, quantization: str | None = None) -> int:
        """What this rank's weights will take, without adapters, by the config. `quantization` is the flag's value."""
        stored = self.config.quantization
        return loaded_bytes(self.weight_map, stored.expected_layouts, dtype, stored.applied_at_load(quantization))

    @property
    def layer_groups(self) -> list[list[PagedAttention]]:
        """Empty, and no block is freed early, unless some layer has a window and all keep state of the same shape."""
        layers = [each.attention for each in self.find(GroupedQueryAttention)]
        if not any(layer.window for layer in layers) or len({layer.state() for layer in self.walk()} - {None}) > 1:
            return []
        groups = group_layers([Window(layer.window, layer.chunked) for layer in layers])
        return [[layers[index] for index in group] for group in groups]

    @property
    def cache_windows(self) -> tuple[Window, ...]:
        return tuple(Window(group[0].window, group[0].chunked) for group in self.layer_groups) or (Window(),)

    def cache_bytes_per_token(self, dtype: torch.dtype) -> int:
        if groups := self.layer_groups:
            return len(groups) * max(map(len, groups)) * groups[0][0].state().bytes_per_token(dtype.itemsize)
        return sum(state.bytes_per_token(dtype.itemsize) for layer in self.walk() if (state := layer.state()))

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent state on this rank, or 0."""
        return sum(state.num_bytes for layer in self.walk() if isinstance(state := layer.state(), RecurrentStateSpec))

    @property
    def attention_break_even(self) -> float:
        """The position at which a token's attention takes as many multiplications as its matrices do."""
        matrices = (spec for spec in self.weight_map.matrices() if spec.adaptable)
        top_k = max((layer.top_k for layer in self.find(Router)), default=1)
        per_token = sum(
            top_k * math.prod(spec.shape[1:]) if spec.experts and not spec.head_stride else math.prod(spec.shape)
            for spec in matrices
        )
        per_position = sum(2 * layer.heads.num_heads * layer.heads.head_dim for layer in self.find(PagedAttention))
        per_position += sum(each.num_heads * (each.width + each.latent_dim) for each in self.find(PagedLatentAttention))
        return per_token / per_position

    @property
    def default_positions(self) -> int:
        """The context when no flag sets it."""
        return min([self.max_positions, *(rope.default_positions for rope in self.find(RotaryEmbedding))])

    @property
    def rope_variant(self) -> bool | int:
        """Identifies the RoPE frequencies, where those depend on the context that was asked for."""
        return max((rope.variant for rope in self.find(RotaryEmbedding)), default=False)

    def load_layers(self, loader: WeightLoader, workspace: Workspace) -> None:
        layers = self.walk()
        for layer in layers:
            layer.load(loader)
        self.store, self._workspace = loader.store, workspace
        self._stateful_layers = [layer for layer in layers if layer.state()]
        for number, group in enumerate(self.layer_groups):
            for member in group:
                member.group = number
        self.hidden = workspace.buffer("output", self.config.hidden_size)
        # A kernel finds a row's adapter by the row's index, so no row is dropped ahead of a layer that needs that.
        last_layers = layers[layers.index(self._stateful_layers[-1]) :]
        self._may_drop_rows = not self.needs_every_row and not any(layer.is_adapted for layer in last_layers)

    def new_caches(self, num_blocks: int, block_size: int, dtype: torch.dtype, num_states: int = 0) -> list[Any]:
        """One for each layer with state. Groups share theirs, with `num_blocks` blocks for each group."""
        kernels, groups = self._workspace.kernels, self.layer_groups
        size = CacheSize(num_blocks * max(len(groups), 1), block_size, num_states)
        if not groups:
            return [layer.new_cache(kernels, size, dtype) for layer in self._stateful_layers]
        shared = [layer.new_cache(kernels, size, dtype) for layer in max(groups, key=len)]
        by_layer: dict[Layer, Any] = {layer: shared[place] for group in groups for place, layer in enumerate(group)}
        return [by_layer[layer] for layer in self._stateful_layers]

    def run(
        self,
        batch: TokenBatch,
        caches: Sequence[Any],
        slots_with_copies: Collection[int] = (),
        images: StepImages | None = None,
    ) -> None:
        """Caches every token of the batch, and leaves the final states of its output rows in `hidden`.

        `slots_with_copies` are those of the batch's adapters that have their own table or bias.
        """
        step = StepContext(
            self._workspace,
            batch,
            dict(zip(self._stateful_layers, caches, strict=True)),
            last_stateful_layer=self._stateful_layers[-1],
            may_drop_rows=self._may_drop_rows,
            slots_with_copies=slots_with_copies,
            images=images,
        )
        with contextlib.suppress(NoOutputRows):
            step.write_output(self.hidden, self.forward(step))

    def compute_logits(self, out: Tensor, hidden: Tensor, adapter_slots: Sequence[int] = ()) -> None:
        self.lm_head.compute_logits(self._workspace, out, hidden, adapter_slots)
