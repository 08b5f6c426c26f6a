"""The Python recipes, each of which checks its own result, and the script that runs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RECIPES = sorted(path.stem for path in (ROOT / "recipes/python").iterdir() if path.suffix == ".py")


def run_recipes(*names, **settings):
    environment = os.environ | {"PYTHON": sys.executable} | settings
    command = [ROOT / "scripts/run-recipes.sh", *names]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_runs(name):
    done = run_recipes(name)
    assert done.returncode == 0, done.stdout + done.stderr
    outcome = done.stdout.splitlines()[-1]
    if outcome.startswith(f"{name}: skipped"):
        pytest.skip(outcome)
    assert outcome.startswith(f"{name}: passed")


def test_a_failure_fails_the_script_and_the_rest_still_run():
    pytest.importorskip("duckdb")
    done = run_recipes("query_with_duckdb", "group_by_in_cudf", PINFRAME_DEVICE="no such device")
    assert done.returncode == 1
    assert done.stdout.splitlines()[-2:] == [
        "query_with_duckdb: FAILED",
        "group_by_in_cudf: FAILED",
    ]


def test_an_unknown_name_is_refused_before_any_recipe_runs():
    done = run_recipes("query_with_duckdb", "duck")
    assert (done.returncode, done.stdout) == (2, "")
    assert "no recipe called 'duck'" in done.stderr
