"""Runs `tokenwire serve`, for a manifest that starts vLLM by this module's name."""

import sys

from tokenwire.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
