"""Makes text from a model or a data set safe to print."""

import re
import sys

# C0 and C1 controls start escape sequences or move the cursor. Tab and newline do no harm.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes control characters, as `\\x1b`, and whatever stdout cannot encode. Safe on any chunk of a stream."""
    encoding = sys.stdout.encoding or "utf-8"
    text = _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)
