"""A tokenizer and a chat template for a model whose folder has neither. This module imports no torch."""

import itertools
import string
from collections.abc import Collection, Iterator
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokenwire._common.model_files import ModelFiles
from tokenwire.errors import SetupError

_END = "<|end|>"
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_MAX_VOCAB_SIZE = 1 << 22


def stand_in_files(vocab_size: int, eos_token_ids: Collection[int], generation_config: dict[str, Any]) -> ModelFiles:
    """Every id has a text: the EOS ids are special tokens, the lowest others are bytes, and the rest are words."""
    ends = sorted(id for id in eos_token_ids if id < vocab_size) or [0]
    if not 256 + len(ends) <= vocab_size <= _MAX_VOCAB_SIZE:
        raise SetupError(
            f"a stand-in tokenizer needs a vocab_size from {256 + len(ends)} to {_MAX_VOCAB_SIZE}, not {vocab_size}: "
            "name a tokenizer with --tokenizer"
        )
    special = {id: f"<|end{index}|>" if index else _END for index, id in enumerate(ends)}
    texts = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), _words())
    vocabulary = {special.get(id) or next(texts): id for id in range(vocab_size)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special.values()))
    return ModelFiles(
        tokenizer_json=tokenizer.to_str(),
        special_tokens={"eos_token": _END},
        chat_templates={"default": _TEMPLATE},
        chat_template_source="a stand-in",
        eos_token_ids=ends,
        generation_config=generation_config,
    )


def _words() -> Iterator[str]:
    """Every run of letters after a space, which byte-level BPE writes as Ġ, with the shortest first."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield "Ġ" + "".join(letters)
