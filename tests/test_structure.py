"""The package's layering, which CONTRIBUTING.md describes."""

import re
from pathlib import Path

import pytest

import pyg_sage_ext

PACKAGE = Path(pyg_sage_ext.__file__).parent
DIRECTORIES = [
    "backends",
    "ops",
    "graph",
    "sampling",
    "nn",
    "inference",
    "io",
    "training",
    "evaluation",
    "cli",
]


def read_source(directory):
    paths = list((PACKAGE / directory).rglob("*.py"))
    assert paths
    return "".join(path.read_text("utf-8") for path in paths)


@pytest.mark.parametrize("directory", DIRECTORIES[:-1])
def test_a_directory_imports_no_later_one(directory):
    imported = set(re.findall(r"(?:from|import) pyg_sage_ext\.(\w+)", read_source(directory)))
    assert imported.isdisjoint(DIRECTORIES[DIRECTORIES.index(directory) + 1 :])


@pytest.mark.parametrize("directory", DIRECTORIES[:-1])
def test_only_the_command_line_names_flags(directory):
    assert re.findall(r"[ (`]--[a-z]+", read_source(directory)) == []


@pytest.mark.parametrize("directory", DIRECTORIES[1:])
def test_only_the_backends_test_for_a_device(directory):
    assert re.findall(r"\.is_(?:cpu|cuda)\b|device\.type [=!]=", read_source(directory)) == []
