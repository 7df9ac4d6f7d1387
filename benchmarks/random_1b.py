"""Saves the "1B" model of docs/performance.md: `python -m benchmarks.random_1b FOLDER`.

It has the layers of Llama 3.2 1B, random bf16 weights, and the vocabulary and tokenizer of SmolLM2.
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "initializer_range": 0.02,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(BASE, **SHAPE)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(BASE).save_pretrained(folder)


if __name__ == "__main__":
    main()
