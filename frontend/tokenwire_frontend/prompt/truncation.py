"""`truncate_prompt_tokens`: a request's own wish to have a long prompt cut, where it would otherwise be refused."""

from dataclasses import dataclass
from typing import Self

from tokenwire._common.pooling import PoolingRequest
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class Truncation:
    max_tokens: int
    keeps_end: bool

    @classmethod
    def of(cls, request: pb.GenerateRequest | PoolingRequest, room: int) -> Self | None:
        """`room` is the most tokens that fit. As in vLLM, generation keeps the end and the other tasks the start."""
        side = request.truncation_side or ("left" if isinstance(request, pb.GenerateRequest) else "right")
        if side not in ("left", "right"):
            raise RequestError('truncation_side must be "left" or "right"', field="truncation_side")
        if not request.HasField("truncate_prompt_tokens"):
            return None
        count = request.truncate_prompt_tokens
        if count < 1 and count != -1:
            message = f"truncate_prompt_tokens must be 1 or more, or -1 to keep what fits, not {count}"
            raise RequestError(message, field="truncate_prompt_tokens")
        return cls(room if count == -1 else min(count, room), keeps_end=side == "left")

    def cut(self, token_ids: list[int], reserved: int) -> list[int]:
        """`reserved` of the tokens go to special tokens, which are added afterwards."""
        extra = min(len(token_ids), max(0, len(token_ids) + reserved - self.max_tokens))
        return token_ids[extra:] if self.keeps_end else token_ids[: len(token_ids) - extra]

    def cut_pair(self, first: list[int], second: list[int], reserved: int) -> tuple[list[int], list[int]]:
        """Cuts the longer text first, as transformers does. If both must be cut, the longer keeps the odd token."""
        room = max(self.max_tokens - reserved, 0)
        shorter_keeps = min(len(first), len(second), room // 2)
        keeps = (room - shorter_keeps, shorter_keeps)[:: 1 if len(first) > len(second) else -1]
        return self.cut(first, self.max_tokens - keeps[0]), self.cut(second, self.max_tokens - keeps[1])
