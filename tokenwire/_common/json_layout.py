"""How constrained JSON is laid out, wherever its grammar is made."""

JSON_WHITESPACE = r"\x20|\n[\x20\t]{0,20}"
"""Enough for compact or indented JSON. With no bound, small models write whitespace until they run out of tokens."""
