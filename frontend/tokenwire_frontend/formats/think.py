"""Reasoning in <think> tags, as DeepSeek R1, Qwen 3 and many others write it."""

from tokenwire_frontend.formats.base import ReasoningFormat, ReplyFormat, ReplyListener
from tokenwire_frontend.formats.cursor import Parsing, TextCursor

_NAMES = (
    *("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "holo2", "kimi_k2", "mimo", "minimax_m2"),
    *("nemotron_v3", "olmo3", "qwen3", "step3", "step3p5"),
)
THINK = ReasoningFormat(_NAMES, "<think>", "</think>")


class ReasoningAsText(ReasoningFormat):
    """Leaves the reasoning in the answer, with both markers, for clients that send nothing back but the answer."""

    def is_used_by(self, template_text: str) -> bool:
        return False

    def parse(self, cursor: TextCursor, listener: ReplyListener, reply: ReplyFormat) -> Parsing[None]:
        if (yield from cursor.follows(self.open)) or reply.reasoning_opened:
            listener.on_text(self.open)
            yield from cursor.until((self.close,), listener.on_text)
            listener.on_text(cursor.take(len(self.close)))


THINK_AS_TEXT = ReasoningAsText(("minimax_m2_append_think",), THINK.open, THINK.close)
