"""Bookkeeping for the paged KV cache: blocks, prefix hashes and what layers declare. Nothing here imports torch."""
