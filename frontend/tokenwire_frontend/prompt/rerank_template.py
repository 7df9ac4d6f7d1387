"""The markup that a GGUF reranker's file puts around a query and a document."""

import re
from typing import NamedTuple

from tokenwire_frontend.prompt.encoder import PairLayout, TextEncoder

# A space joins the word after it, and a line's end the sign before it. So those are tokenized with the texts.
_TEMPLATE = re.compile(r"(.*?)( *)\{query\}(\n*)(.*?)( *)\{document\}(\n*)(.*)", re.DOTALL)


class RerankTemplate(NamedTuple):
    """The markup is tokenized apart from the texts, so that truncation never cuts it."""

    layout: PairLayout
    around_query: tuple[str, str]
    around_document: tuple[str, str]


def read_rerank_template(text: str, encoder: TextEncoder) -> RerankTemplate | None:
    """None for a text without `{query}` and then `{document}`."""
    if not (parts := _TEMPLATE.fullmatch(text)):
        return None
    before, between, after = (encoder.encode(parts[group]) for group in (1, 4, 7))
    return RerankTemplate(PairLayout(before, between, after, None), (parts[2], parts[3]), (parts[5], parts[6]))
