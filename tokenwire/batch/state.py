"""The file beside the output that says which run the output belongs to.

This is a stored format. Every release must read every earlier version: see docs/batch.md before changing it.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from tokenwire.errors import SetupError
from tokenwire.v1 import inference_pb2 as pb

FORMAT = "tokenwire-batch"
VERSION = 1


@dataclass(frozen=True)
class ResumeState:
    input: dict[str, Any]
    """`rows` and `sha256`."""
    settings: dict[str, Any]
    """The flags that were given and can change a row's line, so that a later release's new flags change nothing."""
    model: dict[str, Any]
    """From `model_identity`."""

    def to_bytes(self) -> bytes:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=2).encode() + b"\n"

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] == FORMAT and fields["version"] > VERSION:
                raise SetupError(f"{path} has format version {fields['version']}, from a later release: upgrade")
            parts = [fields[key] for key in ("input", "settings", "model")]
            if fields["format"] == FORMAT and all(isinstance(part, dict) for part in parts):
                return cls(*parts)
        except FileNotFoundError:
            return None
        except (ValueError, LookupError, TypeError):
            pass
        raise SetupError(f"{path} is in the way: it is not the state of a batch run. Move it, or use another --output")


def model_identity(info: pb.GetModelInfoResponse, *, chats: bool) -> dict[str, Any]:
    return {"digest": info.digest, "template": info.template.sha256 if chats else ""}


def changed_settings(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    return [
        f"--{name.replace('_', '-')} was {shown(before.get(name))} and is now {shown(now.get(name))}"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    ]


def changed_model(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    if before.get("digest") != now["digest"]:
        digests = f"digest {str(before.get('digest'))[:12]}, now {now['digest'][:12]}"
        return f"another model: the weights, adapters, tokenizer, dtype or quantization differ ({digests})"
    return "another chat template" if before.get("template") != now["template"] else None
