"""Makes text from a model or a data set safe to print."""

import re

# C0 and C1 controls start escape sequences or move the cursor. Tab and newline do no harm.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells control characters out, as `\\x1b`. Works character by character, so pieces may be cut anywhere."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)
