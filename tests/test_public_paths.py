"""`import pinglab` is cheap, and is all that the manual's dotted paths need."""

import re
import subprocess
import sys
from pathlib import Path

from release_fixtures import FIXTURE_DIRECTORY

import pinglab

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), FIXTURE_DIRECTORY / "manual.toml"]
# Resolving one path imports modules that others need, so each gets its own process.
RESOLVE_PATHS = """
import operator, os, torch
for path in {paths!r}:
    if not os.fork():
        import pinglab
        try:
            operator.attrgetter(path)(pinglab)
        except BaseException:
            print(path, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""
HEAVY_LIBRARIES = {"brian2", "matplotlib", "numba", "pandas", "snntorch", "torch"}


def run_python(script):
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def test_import_loads_no_heavy_library():
    modules = run_python("import sys, pinglab; print(*sys.modules)")
    assert not (HEAVY_LIBRARIES | {"numpy"}) & set(modules)


def test_reading_a_run_loads_no_torch():
    script = """import sys, pinglab
run = pinglab.load_run("trained-loop-on")
run.spec, run.history, run.weights()
print(*sys.modules)"""
    assert not {"brian2", "snntorch", "torch"} & set(run_python(script))


def test_star_import_binds_the_exports_and_no_internal_package():
    namespace = {}
    exec("from pinglab import *", namespace)
    assert {"Spec", "compile", "measure", "train"} <= namespace.keys()
    assert not {"experiments", "runs", "spec"} & namespace.keys()
    assert {*pinglab.__all__, "overrides"} <= set(dir(pinglab))


def test_every_documented_path_resolves_after_a_bare_import():
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    paths = set(re.findall(r"(?<![\w/.])pinglab\.(\w+(?:\.\w+)*)", text))
    assert {"compile", "overrides.override", "backends.snntorch.Readout"} <= paths
    assert {path.partition(".")[0] for path in paths} <= set(dir(pinglab))
    nested_paths = sorted(path for path in paths if "." in path)
    assert run_python(RESOLVE_PATHS.format(paths=nested_paths)) == []
