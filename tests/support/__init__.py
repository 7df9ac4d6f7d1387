"""What several test folders share."""

from pathlib import Path

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]


def shared_data(relative):
    """A path in the folder of public data beside the checkout. Skips the test where that is missing."""
    path = ROOT.parent / "shared" / "data" / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/data/{relative}")
    return path
