"""gpt-oss's MXFP4: stacks of experts in `_blocks` and `_scales`. Nothing else is quantized."""

from tokenwire_backend.weights.formats.base import Layout, QuantizationConfig
from tokenwire_backend.weights.formats.layouts import Mxfp4Layout
from tokenwire_backend.weights.formats.module_names import ModuleSet
from tokenwire_backend.weights.json_config import JsonConfig
from tokenwire_backend.weights.specs import MatrixKind


class Mxfp4Config(QuantizationConfig):
    method = "mxfp4"
    layouts = (Mxfp4Layout("blocks", "scales", in_blocks=True),)

    def __init__(self, config: JsonConfig) -> None:
        self._floats = ModuleSet(config.items("modules_to_not_convert"))

    def layout(self, module: str, kind: MatrixKind) -> Layout | None:
        return self.layouts[0] if ".experts." in module and module not in self._floats else None
