"""Builds the Dockerfile's images without Docker: their install steps, each run in a fresh environment."""

import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.deploy.tools import DEPLOY, TOOLS
from tests.support import ROOT


@dataclass
class Image:
    venv: Path | None = None
    env: dict[str, str] = field(default_factory=lambda: {"PATH": "/usr/local/bin:/usr/bin:/bin"})
    entrypoint: list[str] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)
    user: str = "0:0"


def steps(stage):
    """(instruction, text) for a stage and those that it derives from."""
    stages = {}
    for line in (DEPLOY / "docker/Dockerfile").read_text().replace("\\\n", "").splitlines():
        instruction, _, text = line.partition(" ")
        if instruction == "FROM":
            base, _, name = text.split()
            current = stages[name] = list(stages.get(base, []))
        elif instruction.isupper():
            current.append((instruction, text))
    return stages[stage]


def image(reference):
    """`reference` is as in a manifest, such as registry/tokenwire-frontend:0.1.0."""
    built = Image()
    for instruction, text in steps(re.search(r"tokenwire-([a-z-]+)(:|$)", reference)[1]):
        if instruction == "ENV":
            built.env |= dict(each.replace("$PATH", built.env["PATH"]).split("=") for each in shlex.split(text))
        elif instruction in ("ENTRYPOINT", "CMD"):
            setattr(built, instruction.lower(), json.loads(text))
        elif instruction == "USER":
            built.user = text
        elif instruction == "COPY":
            built.venv = _build(re.fullmatch(r"--from=(\S+) /opt/tokenwire /opt/tokenwire", text)[1])
    return built


@functools.cache
def _build(stage):
    has_torch = stage != "frontend-build"
    if has_torch:
        _need_small_torch()
    venv = TOOLS / "images" / stage
    shutil.rmtree(venv, ignore_errors=True)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"VENV": str(venv), "PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    env["PIP_COMPILE"] = str(not has_torch)
    with tempfile.TemporaryDirectory() as folder:
        context, source = _context(Path(folder, "context")), Path(folder, "src")
        source.mkdir()
        for instruction, text in steps(stage):
            if instruction == "COPY" and text == ". ./":
                shutil.copytree(context, source, dirs_exist_ok=True)
            elif instruction == "COPY":
                shutil.copy(context / text.removesuffix(" ./"), source)
            elif instruction == "RUN":
                result = subprocess.run(text, shell=True, cwd=source, env=env, capture_output=True, text=True)
                assert result.returncode == 0, f"{text}\n{result.stdout[-3000:]}{result.stderr[-3000:]}"
    if has_torch:
        # Pods cannot write bytecode, and pip takes minutes to compile all of these. An import caches what is used.
        imports = "import torch, tokenwire.cli.serve; from transformers import AutoConfig, AutoTokenizer"
        subprocess.run([venv / "bin/python", "-c", imports], cwd=venv, env=env, check=True)
    return venv


def _context(folder):
    """The files that .dockerignore lets through. It lists what to keep, and then what to drop from that."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    dropped = shutil.ignore_patterns(*(line[3:] for line in lines if line.startswith("**/")))
    for kept in (line[1:] for line in lines if line.startswith("!")):
        (folder / kept).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / kept).is_dir():
            shutil.copytree(ROOT / kept, folder / kept, ignore=dropped)
        else:
            shutil.copy(ROOT / kept, folder / kept)
    return folder


def _need_small_torch():
    """The default wheel and its CUDA libraries are too much to fetch for a test."""
    local = ["install", "--dry-run", "--ignore-installed", "--no-deps", "--no-index", "-c", ROOT / "constraints.txt"]
    found = subprocess.run([sys.executable, "-m", "pip", *local, "torch"], capture_output=True).returncode == 0
    if not found and not os.environ.get("TORCH_INDEX_URL"):
        pytest.skip("needs a CPU build of torch: set TORCH_INDEX_URL, or PIP_FIND_LINKS to a folder with its wheel")
