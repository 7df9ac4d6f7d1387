"""A decoder: an embedding, a list of layers and a last norm. That list can be cut into pipeline stages.

Every rank builds the whole decoder, which takes no memory, and loads and runs only its own stage.
"""

import math
from itertools import accumulate

import torch
from torch import Tensor

from tokenwire.errors import SetupError
from tokenwire_backend.layers import Layer, RotaryEmbedding, Scope, StepContext, TokenEmbedding, Workspace
from tokenwire_backend.models.base import CausalLM
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import MatrixSpec

Carried = tuple[Tensor, Tensor | None]
"""What goes from layer to layer, with a row for each token: the residual stream, and by default the last update."""


class Decoder(CausalLM):
    embed_tokens: TokenEmbedding
    layers: list[Layer]
    norm: Layer
    carried_dtype: torch.dtype | None = None  # by default that of the activations

    def __init__(self, config: ModelConfig, scope: Scope) -> None:
        super().__init__(config, scope)
        self.carried_widths = (config.hidden_size, config.hidden_size)  # 0 for a part that is always None
        self.own_layers = range(config.num_layers)

    def embed(self, step: StepContext) -> Carried:
        return self.embed_tokens(step), None

    def run_layer(self, step: StepContext, index: int, carried: Carried) -> Carried:
        residual, update = carried
        update = self.layers[index](step, update, residual)
        if step.images:
            step.images.add_after_layer(index, update)
        return residual, update

    def final_states(self, step: StepContext, carried: Carried) -> Tensor:
        residual, update = carried
        return self.norm(step, update, residual)

    def input_layers(self) -> list[Layer]:
        """Those that `embed` runs."""
        return [self.embed_tokens]

    def may_start_stage(self, index: int) -> bool:
        """False for a layer that needs more from the one before it than is carried. Shared caches need no mention."""
        return True

    def forward(self, step: StepContext) -> Tensor:
        """Ahead of the last stage, the result is the step's rows of `outbox`."""
        carried = self.embed(step) if self.is_first_stage else self._unpack(step)
        for index in self.own_layers:
            carried = self.run_layer(step, index, carried)
        return self.final_states(step, carried) if self.is_last_stage else self._pack(step, carried)

    def keep_stage(self, stage: int, num_stages: int) -> None:
        starts = [0, *self._stage_starts(num_stages), len(self.layers)]
        self.own_layers = range(starts[stage], starts[stage + 1])
        self.is_first_stage, self.is_last_stage = stage == 0, stage == num_stages - 1

    def walk(self) -> list[Layer]:
        if self.is_first_stage and self.is_last_stage:
            return self.walk_every_stage()
        roots = self.layers[self.own_layers.start : self.own_layers.stop]
        if self.is_first_stage:
            roots += self.input_layers()
        if self.is_last_stage:
            roots += [self.norm, *([self.classifier] if self.classifier else [])]
        own = {layer for root in roots for layer in root.walk()}
        if self.is_last_stage:
            own.update(self.lm_head.walk() if self.lm_head.tied else [self.lm_head])
        # Every stage has each RoPE, since the model's digest depends on them all.
        return [layer for layer in self.walk_every_stage() if layer in own or isinstance(layer, RotaryEmbedding)]

    def load_layers(self, loader: WeightLoader, workspace: Workspace) -> None:
        super().load_layers(loader, workspace)
        if not self.is_first_stage:
            self.inbox = workspace.buffer("inbox", sum(self.carried_widths), self.carried_dtype)
        if not self.is_last_stage:
            self.outbox = workspace.buffer("outbox", sum(self.carried_widths), self.carried_dtype)

    def _pack(self, step: StepContext, carried: Carried) -> Tensor:
        rows = self.outbox[: len(step.batch.token_ids)]
        for target, part in zip(rows.split_with_sizes(self.carried_widths, 1), carried, strict=True):
            if part is not None:
                step.kernels.multiply_add(target, part)
        return rows

    def _unpack(self, step: StepContext) -> Carried:
        def copy(name: str, part: Tensor) -> Tensor:
            step.kernels.multiply_add(out := step.scratch(name, part.shape[1], self.carried_dtype), part)
            return out

        residual, other = self.inbox[: len(step.batch.token_ids)].split_with_sizes(self.carried_widths, 1)
        return copy("residual", residual), copy("carried", other) if other.shape[1] else None

    def _stage_starts(self, num_stages: int) -> list[int]:
        """The first layer of each stage after the first. Stages get about equal weights, with the head in the last."""
        allowed = self._allowed_starts()
        if num_stages > len(allowed) + 1:
            why = "" if len(allowed) + 1 == len(self.layers) else ", since some of them share a cache or an indexer"
            raise SetupError(
                f"--pipeline-parallel-size {num_stages} is too large: this model's {len(self.layers)} layers make at "
                f"most {len(allowed) + 1} stages{why}"
            )
        before = list(accumulate(map(_num_weights, self.layers), initial=0))
        total, starts = before[-1] + self.vocab_size * self.config.hidden_size, [0]
        for left in range(num_stages - 1, 0, -1):
            target = before[starts[-1]] + (total - before[starts[-1]]) / (left + 1)
            choices = [index for index in allowed[: len(allowed) - left + 1] if index > starts[-1]]
            starts.append(min((abs(before[index] - target), index) for index in choices)[1])
        return starts[1:]

    def _allowed_starts(self) -> list[int]:
        first_user: dict[Layer, int] = {}
        barred: set[int] = set()
        for index, layer in enumerate(self.layers):
            for stateful in (each for each in layer.walk() if each.state()):
                barred.update(range(first_user.setdefault(stateful, index) + 1, index + 1))
        return [index for index in range(1, len(self.layers)) if index not in barred and self.may_start_stage(index)]


def _num_weights(layer: Layer) -> int:
    """Of whole matrices, so that every rank gets the same count."""
    specs = (spec for each in layer.walk() for spec in each.weights() if isinstance(spec, MatrixSpec))
    sizes = {
        part.module: math.prod(part.shape) * (1 if spec.head_stride else spec.experts or 1)
        for spec in specs
        for part in spec.slices
    }
    return sum(sizes.values())
