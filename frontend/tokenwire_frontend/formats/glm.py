"""GLM 4.5 and later. Each call is

<tool_call>NAME
<arg_key>KEY</arg_key>
<arg_value>VALUE</arg_value>
</tool_call>

From GLM 4.7 on, there are no newlines. Both classes parse both, and differ in what their grammar forces.
"""

from dataclasses import replace

from tokenwire_frontend.formats.tagged_calls import TaggedFormat, Tags


class Glm45Format(TaggedFormat):
    names = ("glm45",)
    signature = r"<tool_call>probecall\s+<arg_key>"
    tags = Tags(
        block_open="<tool_call>",
        call_open="",
        name_close="",
        key_open="<arg_key>",
        key_close="</arg_key>",
        value_open="<arg_value>",
        value_close="</arg_value>",
        call_close="",
        block_close="</tool_call>",
        lead="\n",
    )


class Glm47Format(TaggedFormat):
    names = ("glm47", "glm45")
    signature = r"<tool_call>probecall<arg_key>"
    tags = replace(Glm45Format.tags, gap="", lead="")
