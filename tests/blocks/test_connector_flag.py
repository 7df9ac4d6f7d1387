"""vLLM's --kv-transfer-config, as llm-d and KServe write it."""

import json

import pytest

from tokenwire.cli.vllm_flags.translators import kv_transfer_config
from tokenwire.errors import SetupError

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
TIERS = [{"type": "fs", "root_dir": "/mnt/kv-cache-0"}]


def offloading(**settings):
    return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": settings}


@pytest.mark.parametrize(
    ("config", "options", "told"),
    [
        (NIXL, {"kv_transfer_port": "50053"}, "--kv-peers"),
        (NIXL | {"kv_role": "kv_consumer"}, {"role": "decode"}, "--kv-peers"),
        ({"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}, {}, "is left out"),
        (offloading(cpu_bytes_to_use=2**31), {"kv_offloading_size": "2.0"}, ""),
        (offloading(secondary_tiers=TIERS), {"kv_cache_dir": "/mnt/kv-cache-0"}, ""),
        (offloading(secondary_tiers=TIERS * 2), {"kv_cache_dir": "/mnt/kv-cache-0"}, "later secondary_tiers"),
        (offloading(num_cpu_blocks=9, secondary_tiers=[{"type": "s3"}]), {}, "num_cpu_blocks, secondary_tiers"),
        (
            {
                "kv_connector": "MultiConnector",
                "kv_connector_extra_config": {"connectors": [NIXL, offloading(cpu_bytes_to_use="1073741824")]},
            },
            {"kv_transfer_port": "50053", "kv_offloading_size": "1.0"},
            "--kv-peers",
        ),
    ],
)
def test_it_is_honoured_or_told(config, options, told):
    notes = []
    assert kv_transfer_config(json.dumps(config), notes.append) == options
    assert [told in note for note in notes] == [True] * bool(told)


@pytest.mark.parametrize("config", [NIXL | {"kv_role": "prefill"}, offloading(cpu_bytes_to_use="8Gi")])
def test_a_value_that_is_not_understood_is_refused(config):
    with pytest.raises(SetupError, match="must be"):
        kv_transfer_config(json.dumps(config), print)
