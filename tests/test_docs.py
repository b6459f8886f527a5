"""Each page's `python` and `sh` blocks, in order, beside an `edges.csv` and a `nodes.csv`."""

import inspect
import itertools
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import pyg_sage_ext
from pyg_sage_ext.cli import main
from pyg_sage_ext.nn import encoder

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Prints the command's arguments, and waits until `run_shell_block` has run it.
COMMAND_STUB = "pyg-sage() { printf '%q ' pyg-sage \"$@\"; echo; read -r; }\n"


def run_shell_block(code, is_short):
    """Run `code` in bash, and its `pyg-sage` commands here, which saves their imports."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["bash", "-ec", COMMAND_STUB + code], **pipes) as shell:
        for command in (shlex.split(line) for line in shell.stdout if line.startswith("pyg-sage ")):
            if is_short and command[1] == "train":
                command += ["--trainer.max_epochs", "3"]
            if "--trainer.devices" in command:  # Lightning starts each rank from `sys.argv`.
                subprocess.run(command, check=True)
            else:
                assert main(command[1:]) == 0, command
            print(file=shell.stdin, flush=True)
    assert shell.returncode == 0


@pytest.mark.parametrize(
    "name", [name for name in PAGES if BLOCK.search(PAGES[name].read_text("utf-8"))]
)
def test_examples_run(name, tables, tmp_path, monkeypatch, request):
    text, names = PAGES[name].read_text("utf-8"), {}
    if "$PYG_SAGE_DATA/" in text:
        monkeypatch.setenv("PYG_SAGE_DATA", str(request.getfixturevalue("shared_data").resolve()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(encoder, "AGGREGATORS", dict(encoder.AGGREGATORS))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    blocks = BLOCK.findall(text)
    for (language, code), (_, following) in itertools.pairwise([*blocks, ("", "")]):
        if language == "python":
            exec(code, names)
        else:
            # A few epochs show that a command works, unless the page goes on to check its score.
            run_shell_block(code, is_short="assert" not in following)


@pytest.mark.parametrize("name", PAGES)
def test_link_targets_exist(name):
    for target in re.findall(r"\]\((?!http)([^)#]+)", PAGES[name].read_text("utf-8")):
        assert (PAGES[name].parent / target).exists(), target


def test_the_api_reference_is_current():
    build_reference = runpy.run_path(str(ROOT / "docs" / "build_api.py"))["build_reference"]
    assert PAGES["api.md"].read_text("utf-8") == build_reference(), "Run docs/build_api.py"


@pytest.mark.parametrize("name", pyg_sage_ext.__all__)
def test_the_api_reference_has_every_argument_and_default(name):
    section = PAGES["api.md"].read_text("utf-8").split(f"\n## {name}\n")[1].split("\n## ")[0]
    value = getattr(pyg_sage_ext, name)
    function = value.__init__ if inspect.isclass(value) else value
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name not in ("self", "args", "kwargs"):
            assert str(parameter.replace(annotation=parameter.empty)) in section
