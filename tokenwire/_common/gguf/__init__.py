"""GGUF files, apart from their weights: finding one, and reading its header, config and tokenizer. Needs no torch."""
