"""What several test folders share."""

from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]


def shared_data(relative):
    """A path in the folder of public data beside the checkout. Skips the test where that is missing."""
    import pytest  # benchmarks/gpu.py borrows from this package, and runs without it

    path = ROOT.parent / "shared" / "data" / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/data/{relative}")
    return path
