"""A logits processor that ends a reply after a number of sentences.

tokenwire serve MODEL --logits-processors examples.sentence_limit:SentenceLimit
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenwire_backend.logits_processor import LogitsProcessor


class SentenceLimit(LogitsProcessor):
    def __init__(self, period_id: int, eos_id: int, sentences: int = 1) -> None:
        if sentences < 1:
            raise ValueError("sentences must be at least 1")
        self.period_id, self.eos_id, self.sentences = period_id, eos_id, sentences

    def __call__(self, prompt_token_ids: Sequence[int], output_token_ids: Sequence[int], logits: Tensor) -> Tensor:
        if output_token_ids.count(self.period_id) >= self.sentences:
            logits.fill_(-torch.inf)
            logits[self.eos_id] = 0
        return logits
