"""The pytest plugin behind `make quick`, which chooses tests by rule before any of them runs.

A file is left out if it, its conftest.py or a helper imports something in HEAVY, or if importing it would
load TensorFlow. Of the rest, tests marked `slow` are left out, a parametrised test runs its first case, and
a property test draws few examples.
"""

import ast
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parents[1]
HEAVY = (
    # Other processes, servers and browsers.
    *("subprocess", "multiprocessing", "socket", "selenium", "dask", "hw_sim.devices.fixture"),
    # Training, and long simulations.
    *("tensorflow", "keras", "host.research", "host.demo", "tests.support.campaign"),
)


@cache
def imports_of(path):
    """All that a test or helper imports, but only what a module of the product imports at once."""
    names, nodes, is_test = set(), [ast.parse(path.read_bytes())], path.is_relative_to(ROOT / "tests")
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Module | ast.stmt) and (is_test or not isinstance(node, ast.FunctionDef)):
            nodes += ast.iter_child_nodes(node)
    return names


def is_heavy(path):
    files = [path]
    for file in files:
        names = imports_of(file)
        barred = HEAVY if file.is_relative_to(ROOT / "tests") else ("tensorflow",)
        if any(f"{name}.".startswith(f"{package}.") for name in names for package in barred):
            return True
        files += {source for source in map(source_of, names) if source and source not in files}
    return False


@cache
def source_of(module):
    stem = ROOT.joinpath(*module.split("."))
    return next((path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()), None)


def pytest_collection():
    settings.register_profile("quick", settings.default, max_examples=5)
    settings.load_profile("quick")


def pytest_ignore_collect(collection_path):
    file = collection_path / "conftest.py" if collection_path.is_dir() else collection_path
    return (file.suffix == ".py" and file.is_file() and is_heavy(file)) or None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first_cases = {}
    for item in items:
        if not item.get_closest_marker("slow"):
            first_cases.setdefault(item.nodeid.partition("[")[0], item)
    kept = set(first_cases.values())
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = first_cases.values()
