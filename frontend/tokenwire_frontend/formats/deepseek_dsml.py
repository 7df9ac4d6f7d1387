"""DeepSeek V3.2. All calls are in one block, and each argument says whether it is a string or JSON:

<｜DSML｜function_calls>
<｜DSML｜invoke name="NAME">
<｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜function_calls>

V4 calls the block `tool_calls`.
"""

import re
from dataclasses import replace

from tokenwire_frontend.formats.argument_types import NOT_STRING, STRING, ArgumentType
from tokenwire_frontend.formats.tagged_calls import TaggedFormat, Tags

_DSML = "｜DSML｜"
_STRING_ATTRIBUTE = re.compile(r"""\sstring=["']?(true|false)["']?\s*\Z""")


class DeepSeekV32Format(TaggedFormat):
    names = ("deepseek_v32",)
    signature = rf"<{_DSML}function_calls>"
    tags = Tags(
        block_open=f"<{_DSML}function_calls>",
        call_open=f"<{_DSML}invoke name=",
        name_close=">",
        key_open=f"<{_DSML}parameter name=",
        key_close=">",
        value_close=f"</{_DSML}parameter>",
        call_close=f"</{_DSML}invoke>",
        block_close=f"</{_DSML}function_calls>",
        quote='"',
        lead="\n\n",
        shared_block=True,
    )

    def __init__(self) -> None:
        super().__init__()
        self.markers += (_DSML,)  # the tokenizer's one token in each tag

    def read_key(self, text: str) -> tuple[str, ArgumentType | None]:
        if not (found := _STRING_ATTRIBUTE.search(text)):
            return super().read_key(text)
        return super().read_key(text[: found.start()])[0], STRING if found[1] == "true" else NOT_STRING

    def key_attributes(self, *, is_string: bool) -> str:
        return ' string="true"' if is_string else ' string="false"'


class DeepSeekV4Format(DeepSeekV32Format):
    names = ("deepseek_v4",)
    signature = rf"<{_DSML}tool_calls>"
    tags = replace(DeepSeekV32Format.tags, block_open=f"<{_DSML}tool_calls>", block_close=f"</{_DSML}tool_calls>")
