"""From an image's file to the states that stand for it in a prompt, by transformers' processors and vision towers.

All of it runs on rank 0, and off the engine's thread.
"""
