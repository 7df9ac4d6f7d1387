import json
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.tiny import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 6, "vocab_size": 8192}
    tiny_model(num_attention_heads=8, num_key_value_heads=4, **sizes).save_pretrained(folder, max_shard_size="60MB")
    return folder


@pytest.mark.parametrize("flags", ["", "--tensor-parallel-size 4", "--quantization int8 --dtype bfloat16"])
def test_loading_peaks_within_the_ranks_weights_and_one_shard(sharded, flags):
    command = [sys.executable, "-m", "benchmarks.loading", sharded, *flags.split()]
    mib = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert len(list(sharded.glob("*.safetensors"))) >= 5
    assert mib["weights_mib"] <= mib["after_mib"]
    assert mib["peak_mib"] <= mib["weights_mib"] + mib["largest_shard_mib"]
