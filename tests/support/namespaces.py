"""Two machines, as network namespaces that are joined by veth pairs.

A program that `run_privately` starts is the first machine. It is root in a user namespace of its own, so nothing that
it does can reach the host's network. `python -m tests.support.namespaces PID MODULE...` runs a module on the second.
"""

import os
import shutil
import subprocess
import sys

from tests.support import ROOT
from tests.support.processes import Server, free_port, wait_until

_PRIVATELY = ["unshare", "--map-root-user", "--net"]


def are_available():
    probe = [*_PRIVATELY, "ip", "link", "add", "near", "type", "veth", "peer", "name", "far"]
    return (
        all(map(shutil.which, ("unshare", "nsenter", "ip")))
        and not subprocess.run(probe, capture_output=True).returncode
    )


def run_privately(module, *arguments):
    command = [*_PRIVATELY, sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


class SecondMachine:
    def __enter__(self):
        assert not _has_addresses(), "this must run in a private network namespace"
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        wait_until(lambda: os.readlink(f"/proc/{self._holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        for far in (False, True):
            self._ip("link set lo up", far=far)
        return self

    def __exit__(self, *_):
        self._holder.communicate()

    def start_pair(self, link, *program):
        """Adds a link with this number, and starts one rank under torchrun at each end of it."""
        self._ip(f"link add near{link} type veth peer name far{link} netns {self._holder.pid}")
        port, nodes = free_port(), []
        for node, name in enumerate((f"near{link}", f"far{link}")):
            self._ip(f"address add 10.9.{link}.{node + 1}/24 dev {name}", far=node)
            self._ip(f"link set {name} up", far=node)
            command = [*[__name__, self._holder.pid] * node, "tests.support.torchrun", port, node, 2, 1, *program]
            nodes.append(Server(*command, env={"PRIVATE_LINK": f"{name} 10.9.{link}.1"}))
        return nodes

    def cut(self, link):
        """Packets vanish, and the first machine is told nothing."""
        self._ip(f"address flush dev far{link}", far=True)

    def _ip(self, command, far=False):
        subprocess.run([*_entering(self._holder.pid) * far, "ip", *command.split()], check=True)


def _has_addresses():
    """A new namespace has none, not even on the loopback interface."""
    return bool(subprocess.run(["ip", "-oneline", "address"], capture_output=True, check=True).stdout)


def _entering(pid):
    return ["nsenter", f"--target={pid}", "--net"]


if __name__ == "__main__":
    os.execvp("nsenter", [*_entering(sys.argv[1]), sys.executable, "-m", *sys.argv[2:]])
