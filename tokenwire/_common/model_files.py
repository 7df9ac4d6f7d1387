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
    adapter_chat_templates: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    """By adapter, for those whose folders have other templates than the model's."""
    ids_only: bool = False
    """The model has no tokenizer. `tokenizer_json` only has an entry for each id, and its texts mean nothing."""

    def with_adapter_templates(self, templates: dict[str, str]) -> Self:
        return dataclasses.replace(self, chat_templates=templates, chat_template_source="the adapter's folder")

    def to_bytes(self) -> bytes:
        # These bytes go into the digest, which batch runs resume by. So the later fields count only where they are set.
        later = ("adapter_chat_templates", "ids_only")
        fields = {name: value for name, value in vars(self).items() if value or name not in later}
        return json.dumps(fields, sort_keys=True).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        # During a rollout, a backend of another release may send more fields, or fewer.
        known = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in json.loads(data).items() if name in known})
