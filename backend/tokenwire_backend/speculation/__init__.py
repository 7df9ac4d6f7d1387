"""Speculative decoding: proposers guess tokens, and the next step verifies the guesses."""
