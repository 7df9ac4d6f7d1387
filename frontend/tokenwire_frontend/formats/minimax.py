"""MiniMax M2. All calls are in one block:

<minimax:tool_call>
<invoke name="NAME">
<parameter name="KEY">VALUE</parameter>
</invoke>
</minimax:tool_call>
"""

from tokenwire_frontend.formats.tagged_calls import TaggedFormat, Tags


class MiniMaxFormat(TaggedFormat):
    names = ("minimax_m2",)
    signature = r"<minimax:tool_call>\s*<invoke name="
    tags = Tags(
        block_open="<minimax:tool_call>",
        call_open="<invoke name=",
        name_close=">",
        key_open="<parameter name=",
        key_close=">",
        value_close="</parameter>",
        call_close="</invoke>",
        block_close="</minimax:tool_call>",
        quote='"',
        lead="\n",
        shared_block=True,
    )
