"""The manual's examples run, its links resolve, and the stubs and docstrings are whole."""

import ast
import doctest
import inspect
import itertools
import re
import textwrap
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import pinframe
import pinframe.spark
from pinframe import _native

ROOT = Path(__file__).parents[2]
MANUAL = ["README.md", *sorted(str(it.relative_to(ROOT)) for it in ROOT.glob("docs/**/*.md"))]
# An example is skipped only for want of one of these, so that a misspelt import fails.
OPTIONAL_LIBRARIES = {
    *("cudf", "cupy", "duckdb", "h5py", "jax", "polars"),
    *("pylibcudf", "pyspark", "scipy", "sklearn", "torch", "tqdm"),
}
FENCED_BLOCK = re.compile(r"^ *```(?P<language>[^\n]*)\n(?P<code>.*?)^ *```$", re.S | re.M)


def examples_of(page):
    text = (ROOT / page).read_text()
    for block in FENCED_BLOCK.finditer(text):
        if block["language"] == "python":
            line = text.count("\n", 0, block.start("code"))
            # The blank lines give a traceback the page's own line numbers.
            code = "\n" * line + textwrap.dedent(block["code"])
            yield pytest.param(page, code, id=f"{page}:{line}")


@pytest.mark.parametrize(("page", "code"), [it for page in MANUAL for it in examples_of(page)])
def test_an_example_runs(page, code, monkeypatch, tmp_path):
    # An example may write files, which must not land in the checkout.
    (tmp_path / "datasets").symlink_to(ROOT / "datasets")
    monkeypatch.chdir(tmp_path)
    try:
        exec(compile(code, ROOT / page, "exec"), {})
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_LIBRARIES:
            raise
        pytest.skip(f"it needs {error.name}")


def prose_of(path):
    return FENCED_BLOCK.sub("", path.read_text())


def anchors_of(path):
    """Return the anchors that GitHub gives a page's headings."""
    anchors = set()
    for heading in re.findall(r"^#+ +(.*)", prose_of(path), re.M):
        words = re.sub(r"\]\([^)]*\)", "", heading).strip().lower()
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        numbered = (f"{anchor}-{number}" for number in itertools.count(1))
        anchors.add(next(it for it in itertools.chain([anchor], numbered) if it not in anchors))
    return anchors


def relative_links_of(path):
    """Return the targets of a page's inline links, link definitions and HTML tags."""
    prose = re.sub(r"`[^`\n]*`", "", prose_of(path))
    targets = re.findall(r"""(?:\]\(|^\[[^]^]+\]: +|\b(?:href|src)=")([^\s)"]+)""", prose, re.M)
    return [it for it in targets if not urlsplit(it).scheme]


def resolves(link, page):
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    if anchor and target.suffix == ".md":
        return target.exists() and anchor in anchors_of(target)
    return target.exists()


needs_checkout = pytest.mark.skipif(
    not (ROOT / "src").is_dir(), reason="links lead to files that only a checkout has"
)


@needs_checkout
@pytest.mark.parametrize("page", [*MANUAL, "CHANGELOG.md", "CONTRIBUTING.md"])
def test_every_relative_link_resolves(page):
    assert [it for it in relative_links_of(ROOT / page) if not resolves(it, ROOT / page)] == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# What `to_numpy` can't do\n## Twice\n## Twice\n```sh\n# Comment\n[a](code.md)\n```\n"
        "[a](#what-to_numpy-cant-do) [b](page.md#twice-1) [c](https://example.com) `[d](code.md)`\n"
        '[`e`](gone.md) [f](#comment) [g](page.md#twice-2) <img src="gone.svg">\n[h]: gone.rs\n'
    )
    broken = [it for it in relative_links_of(page) if not resolves(it, page)]
    assert broken == ["gone.md", "#comment", "page.md#twice-2", "gone.svg", "gone.rs"]


def test_the_packages_description_names_pages_and_links_to_none():
    """It is shown apart from the other pages, where a relative link would lead nowhere."""
    description = ROOT / "docs/python.md"
    assert relative_links_of(description) == []
    named = set(re.findall(r"`(docs/[^`]+)`", description.read_text()))
    assert named and named - set(MANUAL) == set()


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
