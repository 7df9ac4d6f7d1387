"""Downloads the files of a Hugging Face Hub model that are needed, and no others.

When the hub is silent, busy or unreachable, a copy in the cache is used at once. With no such copy, the
download is tried again for about a minute.
"""

import functools
import glob
import logging
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from tokenwire.errors import SetupError

log = logging.getLogger(__name__)

_SECONDS_WHEN_CACHED = 5  # how long the hub may take to answer before the cached copy is used
_SECONDS_OTHERWISE = 30
_RETRY_DELAYS = (1, 2, 4, 8, 16, 30)
_BUSY_STATUSES = (429, 500, 502, 503, 504)

SelectFiles = Callable[[Collection[str]], list[str]]
"""Chooses, from the names of a repository's files, those to download."""

# The hub's client reads this when it is first imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


@functools.cache
def download(model: str, revision: str | None, select: SelectFiles, *, progress: bool) -> Path:
    """The folder in the cache that holds the selected files. Its name is the commit's hash."""
    from huggingface_hub import constants

    cached = _cached_snapshot(model, revision, select)
    if constants.HF_HUB_OFFLINE:
        if cached:
            return cached
        raise SetupError(f"{model} is not a folder and is not fully cached: unset HF_HUB_OFFLINE")
    delays = iter(_RETRY_DELAYS)
    while True:
        try:
            return _fetch(model, revision, select, _SECONDS_WHEN_CACHED if cached else _SECONDS_OTHERWISE, progress)
        except Exception as error:
            if cached:
                log.warning("The hub did not serve %s, so the cached copy is used (%s)", model, _first_line(error))
                return cached
            if not _is_busy(error) or (delay := next(delays, None)) is None:
                raise _explain(error, model, revision) from None
            log.warning("The hub is busy, so %s is tried again in %g s (%s)", model, delay, _first_line(error))
            time.sleep(delay)


def _fetch(model: str, revision: str | None, select: SelectFiles, timeout: float, progress: bool) -> Path:
    from huggingface_hub import model_info, snapshot_download
    from tqdm.auto import tqdm

    class SilentBar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs["disable"] = True
            super().__init__(*args, **kwargs)

    # snapshot_download would wait for a silent hub for ever, so a call with a timeout goes first.
    names = [file.rfilename for file in model_info(model, revision=revision, timeout=timeout).siblings or []]
    patterns = [glob.escape(name) for name in select(names)]
    bar = None if progress else SilentBar
    return Path(str(snapshot_download(model, revision=revision, allow_patterns=patterns, tqdm_class=bar)))


def _cached_snapshot(model: str, revision: str | None, select: SelectFiles) -> Path | None:
    """The cached folder of this revision, if it holds any of the selected files."""
    from huggingface_hub import snapshot_download

    try:
        folder = Path(str(snapshot_download(model, revision=revision, allow_patterns=[], local_files_only=True)))
    except (OSError, ValueError):  # nothing is cached, or that is not a valid name
        return None
    return folder if select([str(path.relative_to(folder)) for path in folder.rglob("*")]) else None


def _is_busy(error: BaseException | None) -> bool:
    """Whether the error, or its cause, is a status that another try may not get."""
    while error is not None:
        if getattr(getattr(error, "response", None), "status_code", None) in _BUSY_STATUSES:
            return True
        error = error.__cause__
    return False


def _explain(error: Exception, model: str, revision: str | None) -> SetupError:
    from huggingface_hub import errors

    if isinstance(error, SetupError):
        return error
    if isinstance(error, errors.GatedRepoError):
        return SetupError(f"{model} is gated: accept its terms on the hub and set HF_TOKEN")
    if isinstance(error, errors.RevisionNotFoundError):
        return SetupError(f"{model} has no revision {revision!r}: check --revision")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return SetupError(
            f"{model} is neither a folder nor a model on the hub: check the name, and set HF_TOKEN if it is private"
        )
    return SetupError(
        f"{model} is not a folder, and could not be fetched from the hub: "
        f"check the name, the network and the disk, and set HF_TOKEN if it is private ({_first_line(error)})"
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0][:200] or type(error).__name__
