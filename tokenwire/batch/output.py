"""The output file: locked, appended to row by row, resumed, and put in order at the end.

The process may be killed between any two system calls, and these rules keep the files sound:
- The state file is in place before the first line is written.
- A line counts only once its newline is written. The next run cuts off a torn one and repeats that row.
- A file is replaced only by renaming a complete copy over it.
Nothing is changed until the files have proved to belong to this run.
"""

import errno
import fcntl
import json
import os
import shutil
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from tokenwire.batch.check import DatasetScan
from tokenwire.batch.dataset import Dataset, is_data_file
from tokenwire.batch.lines import is_torn_line, read_line
from tokenwire.batch.rows import RowFailure
from tokenwire.batch.state import ResumeState, changed_model, changed_settings
from tokenwire.batch.summary import RowCounts
from tokenwire.errors import SetupError

_SYNC_SECONDS = 5.0  # a kill loses nothing that was written, and a power cut at most this much
_ELSEWHERE = "It is untouched: use another --output, or delete it to start again"


def output_path(name: str, dataset: Dataset) -> Path:
    """Refuses a path that cannot work, before the data is read."""
    path = Path(os.path.realpath(os.path.expanduser(name)))
    try:
        if not path.parent.is_dir():
            raise SetupError(f"cannot write {name}: there is no folder {path.parent}")
        if name == "-" or name.endswith("/") or (os.path.exists(name) and not path.is_file()):
            raise SetupError(f"--output must be a regular file, which can be resumed and sorted; {name} is not")
        if path.exists() and any(path.samefile(file) for file in dataset.files.values()):
            raise SetupError(f"--output {name} is {'the input' if os.path.isfile(dataset.name) else 'an input file'}")
        if os.path.isdir(dataset.name) and path.parent.samefile(dataset.name) and is_data_file(path):
            raise SetupError(f"--output {name} is in the input folder, where the next run would read it as data")
    except OSError as error:
        raise SetupError(f"cannot write {name}: {error.strerror}") from None
    if path.suffix == ".gz":
        raise SetupError(f"the output is plain JSON Lines, so that it can be resumed: drop the .gz from {name}")
    return path


class OutputFile:
    def __init__(self, path: Path, scan: DatasetScan, settings: dict[str, Any], *, retry_failed: bool = False) -> None:
        self.path = path
        self.done = 0
        self.failures = RowCounts()
        self._scan = scan
        self._has_begun = False
        self._input = {"rows": len(scan), "sha256": scan.sha256}
        self._settings = json.loads(json.dumps(settings))
        self._retry_failed = retry_failed
        self._state_path = path.with_name(f"{path.name}.resume")
        self._copy_path = path.with_name(f".{path.name}.tokenwire-tmp")
        self._state: ResumeState | None = None
        # Where each row's line is. A length of 0 means that it has none.
        self._starts = array("q", bytes(8 * len(scan)))
        self._lengths = array("q", bytes(8 * len(scan)))
        self._end = 0
        self._synced = time.monotonic()

    def __enter__(self) -> Self:
        with self._writing():
            self._existed = self.path.exists()
            self._file = self._lock()
            try:
                self._read_saved()
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            if not self._existed and not os.fstat(self._file).st_size and self._is_at_path(self._file):
                self.path.unlink()
                if self._state:
                    self._state_path.unlink()
            os.fsync(self._file)
        os.close(self._file)

    def lacks(self, index: int) -> bool:
        return index >= len(self._lengths) or not self._lengths[index]

    def begin(self, model: dict[str, Any]) -> None:
        """Ties the output to a model. It comes before the first `append`."""
        if self._state and (change := changed_model(self._state.model, model)):
            raise SetupError(f"{self.path} was begun with {change}. {_ELSEWHERE}")
        with self._writing():
            if not self._state:
                state = ResumeState(self._input, self._settings, model)
                os.close(self._replace(self._state_path, [state.to_bytes()]))
                self._state = state
            os.ftruncate(self._file, self._end)
        if sum(self._lengths) < self._end:  # lines that are to be retried must not stay beside their successors
            self._rewrite()
        self._has_begun = True

    def append(self, index: int, line: bytes, failure: RowFailure | None) -> None:
        with self._writing():
            self._check_intact()
            try:
                rest = memoryview(line)
                while rest:
                    rest = rest[os.write(self._file, rest) :]
            except OSError:
                with suppress(OSError):
                    os.ftruncate(self._file, self._end)
                raise
            self._record(index, len(line), failure)
            self._end += len(line)
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file)
                self._synced = time.monotonic()

    def finish(self) -> None:
        """Puts the lines in input order."""
        with self._writing():
            self._check_intact()
            position = 0
            for start, length in zip(self._starts, self._lengths, strict=True):
                if start != position:
                    break
                position += length
            if position != os.fstat(self._file).st_size:
                self._rewrite()
            os.fsync(self._file)

    def can_resume(self) -> bool:
        """Whether the files on disk still hold the rows that this run has written."""
        with suppress(OSError, SetupError):
            self._check_intact()
            return self._has_begun and self._state_path.exists()
        return False

    def _check_intact(self) -> None:
        """Writes to a deleted file succeed, and so do writes to one that was emptied."""
        if not self._is_at_path(self._file):
            raise SetupError(f"{self.path} was moved, replaced or deleted during the run, which has stopped")
        if os.fstat(self._file).st_size != self._end:
            raise SetupError(f"{self.path} was changed by another program during the run, which has stopped")

    def _record(self, index: int, length: int, failure: RowFailure | None) -> None:
        self._starts[index], self._lengths[index] = self._end, length
        self.done += 1
        if failure:
            self.failures.add_failure(failure, index)

    def _lock(self) -> int:
        while True:
            file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            try:
                _hold(file)
            except BlockingIOError:
                os.close(file)
                raise SetupError(f"another run is writing {self.path}: wait for it, or use another --output") from None
            if self._is_at_path(file):
                return file
            os.close(file)  # the last holder replaced it between our two calls

    def _is_at_path(self, file: int) -> bool:
        return self.path.exists() and os.path.samestat(os.fstat(file), self.path.stat())

    def _read_saved(self) -> None:
        state = ResumeState.read(self._state_path)
        if not os.fstat(self._file).st_size:
            return  # with no line to keep, any run may take the name
        if not state:
            raise SetupError(f"{self.path} exists, with no {self._state_path.name} to resume it from. {_ELSEWHERE}")
        if state.input != self._input:
            rows = f"{state.input.get('rows')} rows then, {len(self._scan)} now"
            raise SetupError(f"{self.path} was begun with another input: the rows have changed ({rows}). {_ELSEWHERE}")
        if changes := changed_settings(state.settings, self._settings):
            raise SetupError(f"{self.path} was begun with other settings: {'; '.join(changes)}. {_ELSEWHERE}")
        openai = self._scan.rows.is_openai
        with open(self._file, "rb", closefd=False) as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n") and is_torn_line(line, openai=openai):
                    break
                if line.strip():
                    saved = read_line(line, openai=openai) if line.endswith(b"\n") else None
                    if not (saved and self._scan.has(saved.index, saved.id) and self.lacks(saved.index)):
                        raise SetupError(f"line {number} of {self.path} is not one that this run wrote. {_ELSEWHERE}")
                    if not (saved.failure and self._retry_failed):
                        self._record(saved.index, len(line), saved.failure)
                self._end += len(line)
        self._state = state

    def _rewrite(self) -> None:
        spans = zip(self._starts, self._lengths, strict=True)
        with self._writing(" Sorting needs room for a second copy."):
            file = self._replace(self.path, (os.pread(self._file, length, start) for start, length in spans))
        self._file, replaced = file, self._file
        os.close(replaced)
        self._end = 0
        for index, length in enumerate(self._lengths):
            self._starts[index] = self._end
            self._end += length

    def _replace(self, path: Path, chunks: Iterable[bytes]) -> int:
        """Returns the new file, locked before it got its name."""
        self._copy_path.unlink(missing_ok=True)
        file = os.open(self._copy_path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        try:
            _hold(file)
            with open(file, "ab", closefd=False) as copy:
                copy.writelines(chunks)
            os.fsync(file)
            with suppress(OSError):  # not every file system has modes
                shutil.copymode(self.path, self._copy_path)
            self._copy_path.replace(path)
        except BaseException:
            os.close(file)
            self._copy_path.unlink(missing_ok=True)
            raise
        with suppress(OSError):  # nor can every one sync a folder
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        return file

    @contextmanager
    def _writing(self, if_full: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            advice = f" The disk or a quota is full: free some space.{if_full}" if full else ""
            raise SetupError(f"cannot write {self.path}: {error.strerror}.{advice}") from None


def _hold(file: int) -> None:
    """Takes the lock, which the kernel drops when the process ends in any way."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems are mounted without locks. A run there is better than none.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
