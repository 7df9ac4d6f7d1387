"""Batch runs that an earlier release began still resume, and their lines keep every key."""

import shutil
from pathlib import Path

import pytest

from tests.support.commands import read_lines

VERSION_1 = Path(__file__).parent / "batch_version_1"


def extends(new, old):
    """A version allows new keys, and no other change."""
    if isinstance(old, dict):
        return all(key in new and extends(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(extends, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("name", ["rows", "openai"])
def test_the_files_of_version_1_resume(tokenwire, server, backend, tmp_path, name):
    """These files stand for what users have on disk. Never regenerate them: add a folder for a new version."""
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    output = tmp_path / f"{name}.out.jsonl"
    flags = ["--seed", 7, "--max-tokens", 6, "--temperature", 0.5, "--stop", "zz", "--logit-bias", '{"5": 1}']
    ran = tokenwire("batch", tmp_path / f"{name}.jsonl", "--output", output, "--server", server.address, *flags)
    assert ran.code == 1, ran.err
    assert len(backend.submits) == 2
    kept = (VERSION_1 / output.name).read_text().splitlines()[:-1]
    assert set(kept) < set(output.read_text().splitlines())
    assert extends(read_lines(output), read_lines(VERSION_1 / f"{name}.finished.jsonl"))
