"""Reasoning in <think> tags, as DeepSeek R1, Qwen 3 and many others write it."""

from tokenwire_frontend.formats.base import ReasoningFormat

THINK = ReasoningFormat(("deepseek_r1", "qwen3"), "<think>", "</think>")
