"""Run the command line in this process."""

import json

from typer.testing import CliRunner

from pinglab.cli import app


def run_command(command, exit_code=0):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def run_json_command(command):
    return json.loads(run_command(f"{command} --json").stdout)
