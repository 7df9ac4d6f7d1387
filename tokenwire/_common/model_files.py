"""A model's tokenizer, chat templates and generation defaults. The backend reads them and sends them to frontends."""

import dataclasses
import json
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    tokenizer_json: str
    """The tokenizer as transformers built it, which may differ from the checkpoint's tokenizer.json."""
    special_tokens: dict[str, Any]
    """Variables for templates, such as `bos_token`."""
    chat_templates: dict[str, str]
    """By name. A single template is named "default". Empty if the model has none."""
    chat_template_source: str
    eos_token_ids: list[int]
    """The union over config.json, generation_config.json and the tokenizer."""
    generation_config: dict[str, Any]

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self), sort_keys=True).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        fields = json.loads(data)
        # A newer backend may send more fields during a rollout.
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})
