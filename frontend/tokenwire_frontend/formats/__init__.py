"""The syntax in which each model family writes its reasoning and tool calls.

A new syntax is one file here and one entry in a table of `registry.py`.
"""
