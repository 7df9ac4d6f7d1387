"""The program of a rank that the driver started. Its options come as a line of JSON on stdin.

The driver keeps that pipe open. When it closes, this rank exits, even if the ranks have not connected yet.
"""

import logging
import os
import threading
import time

from tokenwire._common import children, logs
from tokenwire._common.flags import restore_options
from tokenwire.errors import SetupError
from tokenwire_backend.build import run_follower
from tokenwire_backend.options import BackendOptions


def main() -> None:
    options = restore_options(BackendOptions, children.read_settings())
    logs.configure(options, "backend")
    threading.Thread(target=_end_with_driver, name="driver-watcher", daemon=True).start()
    try:
        run_follower(options)
    except SetupError as error:
        time.sleep(10)  # the driver usually meets the same error, reports it, and ends this rank meanwhile
        logging.getLogger(__name__).error("A rank could not start: %s", error)
        os._exit(2)


def _end_with_driver() -> None:
    while os.read(0, 1):
        pass
    os._exit(0)


if __name__ == "__main__":
    main()
