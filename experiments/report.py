"""Render study.json and scorecard.json as one HTML page, with embedded files and no script."""

import base64
import json
import math
from collections import Counter
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from pydantic import BaseModel, TypeAdapter, ValidationError

from pinglab import InputError
from pinglab.arguments import check_arguments
from pinglab.io.files import write_atomically
from pinglab.validation.records import GateRecord, StageRecord

FORMAT_VERSION = 1
SUMMARY_FILE, SCORECARD_FILE, REPORT_FILE = "study.json", "scorecard.json", "report.html"
_HINT = "run `pinglab reproduce` with this directory as --out to write it"
_NO_VALUE = "–"
_SHOWN_FIELDS = {"name", "key", "checks", "caveats"}


class Score(BaseModel):
    figure: str
    quantity: str
    published: Any
    measured: Any
    tolerance: Any
    status: Literal["hit", "miss", "not run", "unscored"]
    seeds: Any = None
    gradient: Any = None


class FigureEntry(BaseModel):
    name: str
    title: str
    caption: str
    png: str
    csv: list[str] = []


class NetworkEntry(BaseModel):
    name: str
    seed: int
    gradient: str
    seconds: float | None = None
    provenance: dict[str, Any] = {}
    validation: GateRecord | None = None

    @property
    def stages(self) -> list[StageRecord]:
        return list(self.validation.links.values()) if self.validation else []

    @property
    def validation_status(self) -> str:
        if not (self.validation and self.stages):
            return "no record"
        return "passed" if self.validation.all_passed else "failed"


class StudySummary(BaseModel):
    scale: str
    command: str
    figures: list[FigureEntry]
    networks: list[NetworkEntry]
    provenance: dict[str, Any] = {}

    def group_by_validation(self) -> list[list[NetworkEntry]]:
        """Group the networks with identical records, which the report shows once."""
        groups: dict[str, list[NetworkEntry]] = {}
        for network in self.networks:
            if network.stages:
                stages = [stage.model_dump(include=_SHOWN_FIELDS) for stage in network.stages]
                key = json.dumps([network.validation_status, stages])
                groups.setdefault(key, []).append(network)
        return list(groups.values())


def read_summary(directory: Path) -> StudySummary:
    path = directory / SUMMARY_FILE
    version = _read_json(path, TypeAdapter(dict[str, Any])).get("format_version")
    if version != FORMAT_VERSION:
        raise InputError(f"{path}: format_version = {version!r}, not {FORMAT_VERSION}; {_HINT}")
    return _read_json(path, TypeAdapter(StudySummary))


def encode_data_url(directory: Path, name: str, media_type: str) -> str:
    """Encode a file in figures/. Other paths are rejected, since the report is published."""
    figures_directory = (directory / "figures").resolve()
    path = (figures_directory / name.removeprefix("figures/")).resolve()
    if not path.is_relative_to(figures_directory):
        raise InputError(f"{directory / SUMMARY_FILE} names {name!r}, outside figures/; {_HINT}")
    return f"data:{media_type};base64,{base64.b64encode(_read_bytes(path)).decode()}"


def _read_json[Content](path: Path, adapter: TypeAdapter[Content]) -> Content:
    try:
        return adapter.validate_json(_read_bytes(path))
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or "its content"
        raise InputError(f"{path} is corrupt ({field}: {problem['msg']}); {_HINT}") from None


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; {_HINT}") from None


@check_arguments
def write_report(out: str | Path) -> Path:
    """Write report.html from the files in the study directory `out`, and return its path.

    Raises `InputError` if one of those files is missing or corrupt.
    """
    out = Path(out).expanduser()
    study, scores = read_summary(out), _read_json(out / SCORECARD_FILE, TypeAdapter(list[Score]))

    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        encode_data_url=partial(encode_data_url, out),
        format_value=format_value,
        format_duration=lambda s: _NO_VALUE if s is None else str(timedelta(seconds=round(s))),
        file_name=lambda name: Path(name).name,
    )
    page = environment.get_template("report.html.jinja").render(
        study=study,
        scores=scores,
        statuses=Counter(score.status for score in scores),
        gradients=Counter(network.gradient for network in study.networks),
        validation_statuses=Counter(network.validation_status for network in study.networks),
        titles={figure.name: figure.title for figure in study.figures},
    )
    write_atomically(out / REPORT_FILE, page)
    return out / REPORT_FILE


def format_value(value: object) -> str:
    """Format a JSON value for display."""
    match value:
        case None | [] | "":
            return _NO_VALUE
        case bool():
            return "yes" if value else "no"
        case float() if not math.isfinite(value):
            return "undefined"
        case int() | float():
            return f"{value:.4g}" if abs(value) < 1000 else f"{value:,.0f}"
        case list():
            return ", ".join(map(format_value, value))
        case dict():
            return "; ".join(f"{key} {format_value(value[key])}" for key in value) or _NO_VALUE
    return str(value)
