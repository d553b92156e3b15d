"""The code of every page runs, and so does the code of release 1's pages.

A page's Python blocks run in order, in one namespace. `doc_preambles` supplies what a page assumes,
and `doc_limits` reduces the work.
"""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import tomli_w
import typer
from doc_limits import install_limits
from doc_pages import CodeBlock, parse_commands, read_pages, select_blocks
from doc_preambles import PREAMBLES
from release_fixtures import FIXTURE_DIRECTORY

import pinglab
from pinglab.cli import app

ROOT = Path(__file__).parents[1]
PAGES = read_pages(ROOT)
RELEASED_PAGES = {
    page: [CodeBlock(**fields) for fields in blocks]
    for page, blocks in tomllib.loads(
        (FIXTURE_DIRECTORY / "manual.toml").read_text("utf-8")
    ).items()
}


def select_script_blocks(blocks):
    """Select the blocks whose DataLoader workers import the main script again."""
    return [block for block in select_blocks(blocks, "python") if "DataLoader(" in block.source]


def list_python_cases():
    """List every current page, and every released page whose code the current one does not run."""
    cases = []
    for page in PAGES | RELEASED_PAGES:
        blocks = select_blocks(PAGES.get(page, []), "python")
        released_blocks = select_blocks(RELEASED_PAGES.get(page, []), "python")
        if blocks:
            cases.append(pytest.param(page, ROOT / page, blocks, id=page))
        released_sources = [block.source for block in released_blocks]
        if released_sources != [block.source for block in blocks[: len(released_blocks)]]:
            name = f"release-1/{page}"
            cases.append(pytest.param(page, name, released_blocks, id=name))
    return cases


def list_all_blocks():
    return [block for pages in (PAGES, RELEASED_PAGES) for page in pages for block in pages[page]]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Enter an empty directory whose modules, like the support modules, subprocesses can import."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "support"), prepend=os.pathsep)
    monkeypatch.setenv("MPLBACKEND", "agg")
    install_limits(monkeypatch.setattr)
    yield tmp_path
    plt.close("all")


@pytest.mark.parametrize(("page", "filename", "blocks"), list_python_cases())
def test_python_blocks_run(page, filename, blocks, working_directory):
    namespace = {"__name__": "__main__", **PREAMBLES.get(page, dict)()}
    for block in blocks:
        # A block that starts with a file's name is a module, which job processes import.
        if match := re.match(r"# (\w+\.py)\n", block.source):
            footer = "\nimport doc_limits\n\ndoc_limits.install_limits()\n"
            (working_directory / match[1]).write_text(block.source + footer, encoding="utf-8")
        # The padding makes tracebacks show the page's line numbers.
        exec(compile("\n" * (block.line_number - 1) + block.source, filename, "exec"), namespace)
        # Jobs and sweeps return their errors, and do not raise them.
        assert not namespace.get("failures")
        assert not getattr(namespace.get("done"), "failures", None)


def test_data_loader_block_runs_as_a_script(working_directory):
    [block] = select_script_blocks(PAGES["docs/data.md"])
    preamble = "import doc_preambles\n\nglobals().update(doc_preambles.build_data_variables())\n"
    script = working_directory / "script.py"
    script.write_text(preamble + block.source, encoding="utf-8")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "source",
    dict.fromkeys(block.source for block in select_blocks(list_all_blocks(), "toml")),
    ids=len,
)
def test_toml_block_loads_as_a_spec_or_as_population_fields(source, tmp_path):
    path, fields = tmp_path / "spec.toml", tomllib.loads(source)
    if "populations" not in fields:
        spec = pinglab.ping_classifier()
        ahp = pinglab.Receptor(name="ahp", tau_ms=15, reversal_mv=-90)
        spec.replace(receptors=[*spec.receptors, ahp]).save(path)
        document = tomllib.loads(path.read_text())
        document["populations"][1] |= fields
        source = tomli_w.dumps(document)
    path.write_text(source, encoding="utf-8")
    pinglab.Spec.load(path)


@pytest.mark.parametrize(
    "arguments", dict.fromkeys(map(tuple, parse_commands(list_all_blocks()))), ids=" ".join
)
def test_shell_command_parses(arguments):
    name, *options = arguments
    typer.main.get_command(app).commands[name].make_context(name, options)


def test_every_block_has_a_tested_language():
    """A label such as `py` or `bash` would exclude its block from the other tests."""
    languages = {block.language for block in list_all_blocks()}
    assert languages - {"", "text"} == {"python", "sh", "toml", "inline"}
