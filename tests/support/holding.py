"""A logits processor that lets a test catch a real engine at a chosen token."""

import os
import time
from pathlib import Path

from tokenwire_backend.logits_processor import LogitsProcessor


class Hold(LogitsProcessor):
    """The first engine to reach `position` makes `path`, a link to its pid, and waits until `path`.go exists."""

    def __init__(self, position, path):
        self._position, self._path = position, path

    def __call__(self, prompt_token_ids, output_token_ids, logits):
        if len(output_token_ids) == self._position and not os.path.lexists(self._path):
            os.symlink(str(os.getpid()), self._path)
            while not Path(f"{self._path}.go").exists():
                time.sleep(0.01)
        return logits
