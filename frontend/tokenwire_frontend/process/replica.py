"""One backend process of `serve`, and its files in the private folder.

A backend listens in a folder that only the first worker looks in. The workers' links go through a symbolic link to
that folder, so a backend that is started again takes no request until `publish`.
"""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenwire._common import children


def public_folder(folder: str, index: int) -> Path:
    return Path(folder, f"backend-{index}")


def link_address(folder: Path) -> str:
    return f"unix:{folder}/grpc.sock"


def is_listening(folder: Path) -> bool:
    """A backend opens its sockets once it has loaded the model."""
    return (folder / "http.sock").exists()


class Replica:
    child: children.Child

    def __init__(self, index: int, folder: str, settings: Mapping[str, Any], env: Mapping[str, str]) -> None:
        """Starts the process. `settings` are what `tokenwire.cli.backend` reads, less the folders."""
        self.index = index
        self.public_folder, self.own_folder = public_folder(folder, index), Path(folder, f"own-{index}")
        self._error_file = self.own_folder / "error"
        self._env = env
        self._settings = {
            **settings,
            "folder": folder,
            "socket_dir": str(self.own_folder),
            "error_file": str(self._error_file),
        }
        self.start()
        self.publish()

    def start(self) -> None:
        self.withdraw()
        shutil.rmtree(self.own_folder, ignore_errors=True)
        self.own_folder.mkdir()
        self.child = children.Child("tokenwire.cli.backend", self._settings, env=self._env)

    def publish(self) -> None:
        os.symlink(self.own_folder.name, self.public_folder)

    def withdraw(self) -> None:
        self.public_folder.unlink(missing_ok=True)

    @property
    def serving(self) -> bool:
        return self.running and is_listening(self.public_folder)

    @property
    def running(self) -> bool:
        return self.child.process.returncode is None

    def print_error(self) -> None:
        """Prints why the process refused its flags or the model, if it did. Every replica would say the same."""
        if self._error_file.exists():
            print(f"tokenwire serve: error: {self._error_file.read_text(errors='replace')}", file=sys.stderr)
