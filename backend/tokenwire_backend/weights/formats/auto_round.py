"""AutoRound's own config, over GPTQ's or AWQ's tensors. Each module may have its own bits and groups."""

from dataclasses import replace

from tokenwire_backend.weights.formats.awq import AwqLayout
from tokenwire_backend.weights.formats.base import Layout, QuantizationConfig
from tokenwire_backend.weights.formats.gptq import GptqLayout
from tokenwire_backend.weights.formats.module_names import ModuleTable
from tokenwire_backend.weights.json_config import JsonConfig
from tokenwire_backend.weights.specs import MatrixKind

_PACKINGS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
}


class AutoRoundConfig(QuantizationConfig):
    method = "auto-round"
    aliases = ("inc",)

    def __init__(self, config: JsonConfig) -> None:
        config.choice("data_type", {"int": None}, "int")
        packing = config.choice("packing_format", _PACKINGS, "auto_round:auto_gptq")
        common = GptqLayout().with_settings(config)

        def read_layout(settings: JsonConfig) -> Layout | None:
            if settings.count("bits", common.bits) >= 16:
                return None
            layout = common.with_settings(settings)
            if packing == "awq" and layout.bits == 4:
                return AwqLayout(layout.group_size)
            return replace(layout, zero_offset=int(packing != "gptq_v2"))

        extra = config.section("extra_config")
        overrides = {
            f"re:{key}" if "*" in key or "\\" in key else key: read_layout(extra.section(key)) for key in extra.values
        }
        self._default = read_layout(config)
        self._overrides = ModuleTable(overrides.items())
        self.layouts = list(filter(None, [self._default, *overrides.values()]))

    def layout(self, module: str, kind: MatrixKind) -> Layout | None:
        return self._overrides.get(module, self._default if kind == "linear" else None)
