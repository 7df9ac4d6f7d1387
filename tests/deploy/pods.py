"""Runs a pod's container on this machine, much as a kubelet would.

bubblewrap gives it the image's user and variables, a read-only root file system, its volumes and process id 1. Each
pod has a loopback address of its own, which stands in for 0.0.0.0, so ports and host names stay as they are written.
"""

import contextlib
import ctypes
import fcntl
import os
import random
import re
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from tests.deploy.images import image
from tests.deploy.tools import tool
from tests.support.processes import wait_until

# How this machine reaches the model hub.
_INHERITED = re.compile(r"HF_HUB_.*|HF_ENDPOINT|SSL_CERT_.*|REQUESTS_CA_BUNDLE|(https?|no)_proxy", re.IGNORECASE)


def new_address():
    return "127." + ".".join(str(random.SystemRandom().randrange(1, 255)) for _ in range(3))


class Pod:
    """`volumes` maps a mount's path to a folder; others start empty. `env` gives what `valueFrom` would."""

    def __init__(self, spec, folder, *, address=None, hosts=None, volumes=None, env=None):
        self.spec, self.address = spec, address or new_address()
        (self.container,) = spec["containers"]
        self._image = image(self.container["image"])
        self._folder = Path(folder, self.address)
        self._folder.mkdir()
        names = "".join(f"{address} {name}\n" for name, address in (hosts or {}).items())
        (self._folder / "hosts").write_text(f"{Path('/etc/hosts').read_text()}\n{names}")
        self._mounts = {mount["mountPath"]: None for mount in self.container["volumeMounts"]} | (volumes or {})
        given = {each["name"]: each["value"] for each in self.container.get("env") or [] if "value" in each}
        inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        self._env = inherited | self._image.env | {"TOKENWIRE_THREADS": "1"} | given | (env or {})

        command, arguments = self.container.get("command"), self.container.get("args")
        words = (
            [*command, *(arguments or [])] if command else [*self._image.entrypoint, *(arguments or self._image.cmd)]
        )
        words = [re.sub(r"\$\((\w+)\)", lambda name: self._env[name[1]], word) for word in words]
        with open(self._folder / "log", "w") as log:
            self._sandbox = self._start(words, stdout=log, stderr=log, process_group=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # The whole group: just after its start, bubblewrap's child does not yet die with its parent.
        if self._sandbox.poll() is None:
            os.killpg(self._sandbox.pid, signal.SIGKILL)
        self._sandbox.wait()

    def logs(self):
        return (self._folder / "log").read_text()

    def url(self, port):
        ports = {each.get("name"): each["containerPort"] for each in self.container.get("ports", [])}
        return f"{self.address}:{ports.get(port, port)}"

    def passes(self, name):
        assert self._sandbox.poll() is None, f"it exited with {self._sandbox.returncode}:\n{self.logs()}"
        probe = self.container[name]
        if "exec" in probe:
            return self.execute(probe["exec"]["command"]) == 0
        get = probe["httpGet"]
        url = f"{get.get('scheme', 'http').lower()}://{self.url(get['port'])}{get['path']}"
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(url, verify=False, trust_env=False, timeout=60).status_code == 200
        return False

    def wait_ready(self):
        for name in ("startupProbe", "readinessProbe", "livenessProbe"):
            if name in self.container:
                wait_until(lambda name=name: self.passes(name))

    def execute(self, command):
        words = [word.replace("127.0.0.1", self.address) for word in command]
        return self._start(words, stderr=subprocess.DEVNULL).wait()

    def terminate(self):
        (first,) = psutil.Process(self._sandbox.pid).children()
        first.send_signal(signal.SIGTERM)

    def wait(self):
        """The exit code, which must come within the pod's grace period."""
        return self._sandbox.wait(self.spec.get("terminationGracePeriodSeconds", 30))

    def _start(self, words, **settings):
        user, group = self._image.user.split(":")
        flags = ["--unshare-user", "--uid", user, "--gid", group, "--unshare-pid", "--as-pid-1", "--die-with-parent"]
        flags += ["--proc", "/proc", "--dev", "/dev", "--dir", "/tmp"]
        for path, source in self._mounts.items():
            if source is None:
                source = self._folder / path.replace("/", "_")
                source.mkdir(exist_ok=True)
            flags += ["--ro-bind" if path.startswith(("/etc/", "/mnt/")) else "--bind", source, path]
        system = ["/usr", "/bin", "/lib", "/lib64", "/sys", sys.base_prefix, self._image.venv]
        for path in (*system, *(each for each in Path("/etc").iterdir() if each.name != "hosts")):
            flags += ["--ro-bind-try", path, path]
        flags += ["--ro-bind", self._folder / "hosts", "/etc/hosts", "--ro-bind", self._image.venv, "/opt/tokenwire"]
        flags += ["--remount-ro", "/", "--chdir", "/tmp"]
        env = {name: self.address if value == "0.0.0.0" else value for name, value in self._env.items()}
        words = [word.replace("0.0.0.0", self.address) for word in words]
        return subprocess.Popen([tool("bwrap"), *flags, "--", *words], env=env, stdin=subprocess.DEVNULL, **settings)


@contextlib.contextmanager
def private_network():
    """torchrun's store listens on every interface, so it gets a network that has only loopback."""
    libc, new_network = ctypes.CDLL(None), 0x40000000
    with open("/proc/thread-self/ns/net") as outer:
        if libc.unshare(new_network):
            pytest.skip("needs the right to make a network namespace")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
            yield
        finally:
            assert libc.setns(outer.fileno(), new_network) == 0
