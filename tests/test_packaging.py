"""Install pinglab offline, as a wheel and as an editable project, and use it from outside."""

import re
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
SOURCE_DIRECTORIES = SETTINGS["package-dir"]
# mypy must report the error that a line's comment names, and no other.
USER_SCRIPT = """\
import numpy as np
import pinglab
from pinglab import measure
from pinglab.experiments.jobs import Job

spec = pinglab.ping_classifier(n_e=64, dt_ms=0.2).with_population("e", refractory_ms=2)
model = pinglab.compile(spec, dtype="float32")
x = pinglab.poisson(np.ones((2, 784)), duration_ms=100, dt_ms=spec.dt_ms)
result = model(x, record=("spikes",))
result.logits.sum().backward()
print(measure.spectrum(result.spikes["e"]), pinglab.compile(spec, "brian2")(x).logits.argmax(1))
recipe = pinglab.overrides.override(pinglab.Recipe(epochs=3), {"seed": 1})
run = pinglab.train(spec, "runs/first", recipe)
print(pinglab.evaluate(run).accuracy, pinglab.load_run("trained-loop-on").spec.digest())
print(pinglab.validate(spec).passed, pinglab.recipe.VARIABLE_RATES_HZ, pinglab.__version__, Job)
print(pinglab.experiments.jobs.Local(), pinglab.backends.snntorch.Readout)
model(x, interventions=[pinglab.interventions.Delete("e", probability=0.5)], state=result.state)
print(pinglab.meanfield.MeanField.from_spec(spec, weights=run.weights()), pinglab.plots.style())

pinglab.compyle(spec)  # attr-defined
pinglab.compile(spec, engin="eager")  # call-overload
pinglab.validate(spec, sede=1)  # call-arg
pinglab.Recipe(epoch=3)  # call-arg
result.logit  # attr-defined
model.clamp_weight()  # attr-defined
run.specification  # attr-defined
measure.spectrum(x).peak  # attr-defined
pinglab.plots.rastr  # attr-defined
pinglab.interventions.Delete("e", probabilty=0.5)  # call-arg
"""


class Installation(NamedTuple):
    python: Path
    site_packages: Path
    checkout: Path


def run_command(*command, directory):
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def list_source_files(directory):
    """The paths below `directory`, without caches, hidden files and symbolic links."""
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return [path.relative_to(directory) for path in paths if "__pycache__" not in path.parts]


def install_copy(directory, *pip_options):
    """Install a copy of the checkout in a new environment that shares this one's libraries."""
    checkout, environment = directory / "checkout", directory / "environment"
    for name in [*SOURCE_DIRECTORIES.values(), "scripts"]:
        for path in list_source_files(ROOT / name):
            (checkout / name / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name / path, checkout / name / path)
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    venv.create(environment, symlinks=True)
    [site_packages] = environment.glob("lib/*/site-packages")
    # The .pth files in these directories are not read, so this environment's pinglab is not found.
    libraries = [path for path in sys.path if Path(path).name == "site-packages"]
    (site_packages / "shared.pth").write_text("\n".join(libraries))
    python = environment / "bin" / "python"
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", *pip_options]
    run_command(python, "-m", "pip", "install", "-I", *options, checkout, directory=directory)
    return Installation(python, site_packages, checkout)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return install_copy(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def editable(tmp_path_factory):
    return install_copy(tmp_path_factory.mktemp("editable"), "--editable")


def test_wheel_has_every_module_stub_data_file_and_pretrained_run(wheel):
    expected = {
        Path(*package.split("."), path)
        for package, directory in SOURCE_DIRECTORIES.items()
        for path in list_source_files(ROOT / directory)
    }
    installed = {"pinglab" / path for path in list_source_files(wheel.site_packages / "pinglab")}
    assert installed == expected
    assert {".py", ".pyi", ".typed", ".npz", ".safetensors"} <= {path.suffix for path in installed}


def test_editable_install_exposes_new_modules_and_no_other_top_level_package(editable, tmp_path):
    (editable.checkout / "experiments" / "added.py").write_text("VALUE = 7\n")
    script = """import importlib.util, pinglab.experiments.added as added
print(added.VALUE, *map(importlib.util.find_spec, ["backends", "experiments", "validation"]))"""
    output = run_command(editable.python, "-c", script, directory=tmp_path)
    assert output.split() == ["7", "None", "None", "None"]


def test_mypy_reports_exactly_the_mistakes_in_a_script(wheel, editable, tmp_path):
    """One test, so that both runs share mypy's cache of torch and NumPy."""
    (tmp_path / "script.py").write_text(USER_SCRIPT)
    expected = [
        (str(line_number), line.partition("  # ")[2])
        for line_number, line in enumerate(USER_SCRIPT.splitlines(), start=1)
        if "  # " in line
    ]
    for installation in (wheel, editable):
        command = [installation.python, "-m", "mypy", "--config-file=", "script.py"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        errors = re.findall(r"^\S+:(\d+): error: .*\[(\S+)\]$", process.stdout, re.MULTILINE)
        assert list(dict.fromkeys(errors)) == expected, process.stdout + process.stderr
