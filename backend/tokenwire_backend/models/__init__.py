"""From a checkpoint to a decoder that runs on a kernel set.

`config` and `families` turn config.json into a `spec`; `layout` says which slices of which tensors a rank needs;
`loader` reads them through `shards`, adds `adapters`, and packs them for the `decoder`.
"""

from tokenwire_backend.models.adapters import Adapter, read_adapters
from tokenwire_backend.models.config import read_spec
from tokenwire_backend.models.decoder import Decoder
from tokenwire_backend.models.digest import weights_digest
from tokenwire_backend.models.layout import check_split, weight_bytes
from tokenwire_backend.models.loader import load_decoder, random_decoder
from tokenwire_backend.models.pooling import Pooling, read_pooling
from tokenwire_backend.models.spec import ModelSpec

__all__ = [
    "Adapter",
    "Decoder",
    "ModelSpec",
    "Pooling",
    "check_split",
    "load_decoder",
    "random_decoder",
    "read_adapters",
    "read_pooling",
    "read_spec",
    "weight_bytes",
    "weights_digest",
]
