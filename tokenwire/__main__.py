"""`python -m tokenwire` is the `tokenwire` command."""

import sys

from tokenwire.cli import main

if __name__ == "__main__":
    sys.exit(main())
