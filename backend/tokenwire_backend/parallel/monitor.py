"""Ends every rank when any rank dies.

A thread on each rank takes part in a heartbeat, an all-reduce on a process group of its own, so it runs
whether the ranks are loading, working or idle. A process that dies closes its sockets, which fails the
heartbeat at once; a machine that vanishes or freezes fails it by timeout. The main thread may be stuck in a
collective for good by then, so the process ends without unwinding.
"""

import contextlib
import logging
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from enum import IntEnum
from typing import NoReturn

import torch
from torch import distributed

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.5
_HEARTBEAT_TIMEOUT = timedelta(seconds=60)
_LINK_TIMEOUT = timedelta(seconds=15)  # between machines that are serving, where streams wait for the failover
_GRACE_SECONDS = 3


class _RankState(IntEnum):
    """A heartbeat gives every rank the highest state that any rank is in."""

    RUNNING = 0
    DRAINING = 1  # a follower got SIGTERM
    CLOSED = 2
    FAILED = 3  # a follower is leaving before the driver has closed


def reason_of(error: RuntimeError) -> str:
    """The first sentence of torch.distributed's message, without its place in the C++ source."""
    return re.split(r"\. |\n", re.sub(r"^\[.*?\] ", "", str(error)))[0]


class RankMonitor:
    def __init__(
        self, rank: int, children: Sequence[subprocess.Popen[bytes]] = (), *, quiet: bool = False, hasty: bool = False
    ) -> None:
        """`children` are ranks 1 and up, where this process started them. They are watched from now on.

        A `hasty` monitor gives up sooner once it is `serving`. Start-up or a user's program may hold the GIL long.
        """
        self.serving = False
        self._hasty = hasty
        self._rank, self._children, self._quiet = rank, children, quiet
        self._state = _RankState.RUNNING
        self._wake, self._ended, self._dying = threading.Event(), threading.Event(), threading.Lock()
        for child in children:
            threading.Thread(target=self._watch, args=(child,), name="rank-watcher", daemon=True).start()

    def start(self) -> None:
        channel = distributed.new_group(backend="gloo", timeout=_HEARTBEAT_TIMEOUT)
        threading.Thread(target=self._heartbeat, args=(channel,), name="rank-heartbeat", daemon=True).start()
        if self._rank and threading.current_thread() is threading.main_thread():
            self._pass_on_signals()

    def stop(self) -> None:
        """Returns once every rank knows. After that a rank may exit without ending the others."""
        self._state = _RankState.FAILED if self._rank else _RankState.CLOSED
        self._wake.set()
        self._ended.wait()

    def reap(self) -> None:
        for child in self._children:
            if child.stdin:
                child.stdin.close()
            try:
                child.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Ends the process in one line, not a traceback, when a gloo collective loses its peer."""
        try:
            yield
        except RuntimeError as error:
            self._die(reason_of(error))

    def _pass_on_signals(self) -> None:
        """torchrun and systemd signal every rank, but followers must work on while the driver drains.

        A Python handler would not run while the main thread waits for a message. The wake-up pipe is
        written at once.
        """
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)

        def wait() -> None:
            os.read(read_end, 1)
            self._state = max(self._state, _RankState.DRAINING)

        threading.Thread(target=wait, name="rank-signals", daemon=True).start()

    def _heartbeat(self, channel: distributed.ProcessGroup) -> None:
        told = False
        while True:
            state = torch.tensor([self._state])
            with self.guard():
                beat = distributed.all_reduce(state, distributed.ReduceOp.MAX, channel, async_op=True)
                beat.wait(_LINK_TIMEOUT if self._hasty and self.serving else _HEARTBEAT_TIMEOUT)
            if int(state) == _RankState.FAILED:
                self._die("it stopped with an error")
            if int(state) == _RankState.CLOSED:
                break
            if self._rank == 0:
                if int(state) == _RankState.DRAINING and not told:
                    told = True
                    os.kill(os.getpid(), signal.SIGTERM)
                self._wake.wait(_HEARTBEAT_SECONDS)
        del channel, beat
        self._ended.set()
        if self._rank:  # the main thread normally leaves first; it can't if the driver gave up half way through a step
            time.sleep(_GRACE_SECONDS)
            os._exit(0)

    def _watch(self, child: subprocess.Popen[bytes]) -> None:
        child.wait()
        if self._state != _RankState.CLOSED:
            self._die("it exited")

    def _die(self, reason: str) -> NoReturn:
        if self._rank and self._ended.is_set():
            os._exit(0)
        self._dying.acquire()  # never released: only the first thread to notice reports it
        if self._children:
            time.sleep(0.1)  # a process closes its sockets a moment before it has an exit code
        codes = {rank: child.returncode for rank, child in enumerate(self._children, 1) if child.returncode is not None}
        if codes:
            rank = min(codes, key=lambda rank: codes[rank] == 1)  # the ranks that it took down exit with 1
            how = f"was killed by signal {-codes[rank]}" if codes[rank] < 0 else f"exited with code {codes[rank]}"
            log.critical("Rank %d %s, so the backend stops", rank, how)
        elif not self._quiet and self._state != _RankState.FAILED:
            log.critical("Rank %d lost another rank, so the backend stops: %s", self._rank, reason)
        for child in self._children:
            child.kill()
        os._exit(1)
