"""`tokenwire`, with a vision tower that makes the file $BUSY_FILE and then repeats its work until that is gone."""

import os
import runpy
from pathlib import Path

from tokenwire_backend.vision.tower import VisionTower


def _encode_until_released(self, tensors, encode=VisionTower.encode):
    busy = Path(os.environ["BUSY_FILE"])
    busy.touch()
    while busy.exists():
        encode(self, tensors)
    return encode(self, tensors)


if __name__ == "__main__":
    VisionTower.encode = _encode_until_released
    runpy.run_module("tokenwire", run_name="__main__")
