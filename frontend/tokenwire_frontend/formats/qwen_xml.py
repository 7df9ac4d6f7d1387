"""The XML of Qwen3-Coder, which Qwen 3.5, Nemotron 3 and Step 3.5 also use. Each call is

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>

Seed-OSS has its own outer tags, and no newlines around a value.
"""

from dataclasses import replace

from tokenwire_frontend.formats.base import ReasoningFormat
from tokenwire_frontend.formats.tagged_calls import TaggedFormat, Tags

SEED_THINK = ReasoningFormat(("seed_oss",), "<seed:think>", "</seed:think>")


class QwenXmlFormat(TaggedFormat):
    names = ("qwen3_coder", "qwen3_xml", "mimo", "step3p5")
    signature = r"<tool_call>\s*<function="
    tags = Tags(
        block_open="<tool_call>",
        call_open="<function=",
        name_close=">",
        key_open="<parameter=",
        key_close=">",
        value_close="</parameter>",
        call_close="</function>",
        block_close="</tool_call>",
        padding="\n",
        optional_block=True,
    )


class SeedFormat(TaggedFormat):
    names = ("seed_oss",)
    signature = r"<seed:tool_call>\s*<function="
    tags = replace(QwenXmlFormat.tags, block_open="<seed:tool_call>", block_close="</seed:tool_call>", padding="")
