"""What every architecture has in common: the interface that the runtime sizes, loads and runs it through."""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from tokenwire.errors import SetupError
from tokenwire_backend.cache.groups import Window
from tokenwire_backend.cache.spec import CacheSize, RecurrentStateSpec
from tokenwire_backend.engine.request import Task
from tokenwire_backend.layers import (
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
from tokenwire_backend.models.shared_cache import LayerGroups
from tokenwire_backend.weights.assembly import loaded_bytes
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import MatrixSpec, WeightMap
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

    may_mix_shapes = False  # layers of different shapes may share blocks; block tables must then be scaled
    is_first_stage = is_last_stage = True
    inbox: Tensor  # after the first stage: `run` starts from its first T rows
    outbox: Tensor  # ahead of the last stage: `run` leaves its result in the first T rows

    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        self.config = config
        self.vocab_size = config.vocab_size
        self.tasks: frozenset[Task] = frozenset({"generate", "pool"})

    def add_classifier(self, classifier: Classifier) -> None:
        """The model then generates no more, and loads its output head only if the classifier reads that."""
        self.classifier, self.tasks = classifier, frozenset({"pool"})
        self.lm_head.tied |= not classifier.tokens

    def keep_stage(self, stage: int, num_stages: int) -> None:
        """From now on `walk` and `find` see only the layers of this pipeline stage, and so do sizing and loading."""
        raise SetupError("--pipeline-parallel-size is for decoders. An encoder scales with more backends")

    def walk_every_stage(self) -> list[Layer]:
        return super().walk()

    @property
    def weight_map(self) -> WeightMap:
        """Of every stage, which is what a checkpoint or an adapter is checked against."""
        specs = tuple(spec for layer in self.walk_every_stage() for spec in layer.weights())
        unused = f"{self.unused_tensors}|{_BESIDE_THE_TEXT_MODEL}"
        return WeightMap(specs, self.renames, unused, (self.lm_head.embedding.spec, self.lm_head.spec))

    @property
    def own_weights(self) -> WeightMap:
        return replace(self.weight_map, specs=tuple(spec for layer in self.walk() for spec in layer.weights()))

    @property
    def own_tables(self) -> dict[MatrixSpec, MatrixSpec]:
        """The embedding and the head, where this stage runs them, each with the matrix that it may be tied to."""
        embedding, head = self.weight_map.tables
        return dict.fromkeys([embedding] * self.is_first_stage + [head] * self.is_last_stage, embedding)

    def weight_bytes(self, dtype: torch.dtype, quantization: str | None = None) -> int:
        """What this rank's weights will take, without adapters, by the config. `quantization` is the flag's value."""
        stored = self.config.quantization
        return loaded_bytes(self.own_weights, stored.expected_layouts, dtype, stored.applied_at_load(quantization))

    @property
    def layer_groups(self) -> LayerGroups:
        return LayerGroups(self.walk_every_stage(), self.walk(), may_mix_shapes=self.may_mix_shapes)

    @property
    def cache_windows(self) -> tuple[Window, ...]:
        """Of each group of layers."""
        return self.layer_groups.windows

    def cache_bytes_per_token(self, dtype: torch.dtype) -> int:
        if (groups := self.layer_groups).members:
            return groups.bytes_per_token(dtype)
        return sum(state.bytes_per_token(dtype.itemsize) for layer in self.walk() if (state := layer.state()))

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent state on this rank, or 0."""
        return sum(state.num_bytes for layer in self.walk() if isinstance(state := layer.state(), RecurrentStateSpec))

    @property
    def attention_break_even(self) -> float:
        """The position at which a token's attention takes as many multiplications as its matrices do."""
        matrices = (spec for spec in self.weight_map.matrices() if spec.adaptable)
        layers = self.walk_every_stage()
        top_k = max((layer.top_k for layer in layers if isinstance(layer, Router)), default=1)
        per_token = sum(
            math.prod(spec.shape) * (top_k / spec.experts if spec.experts and not spec.head_stride else 1)
            for spec in matrices
        )
        plain = [each for each in layers if isinstance(each, PagedAttention)]
        latent = [each for each in layers if isinstance(each, PagedLatentAttention)]
        per_position = sum(2 * layer.heads.num_heads * layer.heads.head_dim for layer in plain)
        per_position += sum(each.num_heads * (each.width + each.latent_dim) for each in latent)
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
        self._groups = self.layer_groups
        for number, group in enumerate(self._groups.members):
            for member in group:
                member.group = number
        self.hidden = workspace.buffer("output", self.config.hidden_size)
        # A kernel finds a row's adapter by the row's index, so no row is dropped ahead of a layer that needs that.
        self._last_stateful = self._stateful_layers[-1:] if self.is_last_stage else []
        last_layers = layers[layers.index(self._last_stateful[0]) :] if self._last_stateful else []
        self._may_drop_rows = not self.needs_every_row and not any(layer.is_adapted for layer in last_layers)

    def new_caches(self, num_blocks: int, block_size: int, dtype: torch.dtype, num_states: int = 0) -> list[Any]:
        """One for each layer with state. Groups share theirs, with `num_blocks` blocks for each group."""
        kernels, size = self._workspace.kernels, CacheSize(num_blocks, block_size, num_states)
        shared = self._groups.allocate(kernels, num_blocks, block_size, dtype) if self._groups.members else {}
        return [shared.get(layer) or layer.new_cache(kernels, size, dtype) for layer in self._stateful_layers]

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
            {layer: self._groups.view(layer, each) for layer, each in zip(self._stateful_layers, caches, strict=True)},
            last_stateful_layer=next(iter(self._last_stateful), None),
            may_drop_rows=self._may_drop_rows,
            slots_with_copies=slots_with_copies,
            images=images,
        )
        with contextlib.suppress(NoOutputRows):
            states = self.forward(step)
            if self.is_last_stage and len(batch.output_rows):
                step.write_output(self.hidden, states)

    def compute_logits(self, out: Tensor, hidden: Tensor, adapter_slots: Sequence[int] = ()) -> None:
        self.lm_head.compute_logits(self._workspace, out, hidden, adapter_slots)
