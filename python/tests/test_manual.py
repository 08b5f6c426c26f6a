"""The manual's examples run, and the stubs and docstrings are whole."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import pytest

import pinframe
import pinframe.spark
from pinframe import _native

ROOT = Path(__file__).parents[2]
EXAMPLES = [
    pytest.param(example, id=f"{page}-{number}")
    for page in (
        "README.md",
        "docs/python.md",
        "docs/datasets.md",
        "docs/interop.md",
        "docs/pandas.md",
        "docs/queries.md",
        "docs/spark.md",
        "docs/tensors.md",
        "docs/training.md",
    )
    for number, example in enumerate(
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    )
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs(example, monkeypatch):
    for library in ("torch", "polars", "scipy"):
        if library in example:
            pytest.importorskip(library)
    monkeypatch.chdir(ROOT)
    exec(example, {})


def test_the_packages_docstring_runs():
    failed, attempted = doctest.testmod(pinframe)
    assert (failed, attempted > 0) == (0, True)


def test_everything_public_has_a_docstring():
    items = [*(getattr(pinframe, name) for name in pinframe.__all__), pinframe.spark.map_in_arrow]
    for kind in [it for it in items if inspect.isclass(it) and not issubclass(it, Exception)]:
        members = inspect.getmembers(kind, lambda it: isinstance(it, property) or callable(it))
        items += [member for name, member in members if not name.startswith("_")]
    assert [item for item in items if not item.__doc__] == []


def test_the_stubs_name_what_the_module_has():
    def check(real, stubs):
        named = {it.name: it for it in stubs if isinstance(it, ast.ClassDef | ast.FunctionDef)}
        own = {name for name in vars(real) if not name.startswith("_")}
        constants = {it.target.id for it in stubs if isinstance(it, ast.AnnAssign)} & own
        assert own - constants == set(named) - {"__new__"}
        for name in own - constants:
            if isinstance(stub := named[name], ast.ClassDef):
                check(getattr(real, name), stub.body)
            elif not stub.decorator_list:
                parameters = inspect.signature(getattr(real, name)).parameters
                assert list(parameters) == [argument.arg for argument in stub.args.args]

    check(_native, ast.parse(Path(pinframe.__file__).with_name("_native.pyi").read_text()).body)
