"""Arguments and options that several commands share, and what they resolve to."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import pinglab
from pinglab.errors import InputError, format_choices

# The loop strength of each preset.
PRESETS = {"loop-on": 1.0, "loop-off": 0.0}

SpecArgument = Annotated[str, Argument(metavar="SPEC", help="loop-on, loop-off, or a TOML file.")]
NetworkArgument = Annotated[
    str, Argument(metavar="SPEC|RUN", help="loop-on, loop-off, a TOML file, or a run.")
]
Json = Annotated[bool, Option("--json", help="Print only the result, as JSON.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace any output file that is not an input.")
]
Backend = Annotated[str, Option(help="torch or brian2.")]
Engine = Annotated[str, Option(help="auto, fused or eager.")]
Dtype = Annotated[str, Option(help="float32 or float64.")]
RunDtype = Annotated[
    str | None, Option(help="float32 or float64.  [default: the run's, or the backend's]")
]
RunDuration = Annotated[
    float | None, Option(help="Presentation length.  [default: the run's, or 200]")
]
Device = Annotated[str, Option(help="auto (CUDA if there is a GPU), cpu, cuda:N or mps.")]
Checkpoint = Annotated[str, Option(help="A run's weights: best or final.")]
Set = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a field of the spec, as in populations.e.leak_us=0.1. Repeatable.",
    ),
]
DATA_HELP = (
    "an .npz, .csv, .dat, .gdf or .h5 file of intensities or spike events, or a directory of "
    "those or of IDX files."
)
Data = Annotated[str | None, Option(metavar="SOURCE", help=f"Input data: {DATA_HELP}")]
Read = Annotated[
    list[str] | None,
    Option(
        metavar="KEY=VALUE",
        help="How to read --data. The keys are classes, label_column, time_column, "
        "channel_column, presentation_columns, ignore_columns, population, header, separator, "
        "decimal, full_scale, time_unit, repeats, late, n_channels and sensor_size, as in "
        "time_unit=s or classes=A,B; docs/data.md has their values. Repeatable.",
    ),
]
TrainingImages = Annotated[int | None, Option(help="Limit the training split to this size.")]
ValidationImages = Annotated[int | None, Option(help="Limit the validation split to this size.")]
InputRates = Annotated[
    str | None,
    Option(
        "--input-rate-hz",
        metavar="RATES",
        help="A full pixel's rate: one (25 by default in training), several to draw from, as in "
        "5,10,25, or `variable` for the study's eleven.",
    ),
]


def drop_unset(**options: Any) -> dict[str, Any]:
    """Return the options that are not None."""
    return {name: value for name, value in options.items() if value is not None}


def refuse_options(names: Iterable[str], when: str) -> None:
    """Raise for the first of the parameter `names`, since it has no effect `when`."""
    for name in names:
        raise InputError(f"--{name.replace('_', '-')} does nothing {when}; omit it")


def digest_settings(settings: object) -> str:
    """Return a short digest of `repr(settings)`, for a default directory name."""
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:8]


def parse_read(texts: list[str] | None, data: str | None) -> dict[str, Any]:
    read: dict[str, Any] = {}
    for text in texts or []:
        key, _, value = map(str.strip, text.partition("="))
        if data is None:
            raise InputError(f"--read {text} has nothing to read; add --data PATH")
        if not key or not value or key in read:
            raise InputError(f"--read {text!r}: write it as KEY=VALUE, and give each key once")
        read[key] = value
    return read


def parse_changes(texts: list[str] | None) -> dict[str, Any]:
    """Parse `--set` for a command that runs one network."""
    settings = pinglab.overrides.parse_settings(texts or [])
    for key, values in settings.items():
        if len(values) != 1:
            raise InputError(
                f"--set {key} has {len(values)} values; give one, with a decimal point or as a "
                "list such as [1,2], or try each with `pinglab sweep`"
            )
    return {key: values[0] for key, values in settings.items()}


def parse_rates(text: str | None) -> tuple[float, ...] | None:
    if text == "variable":
        return pinglab.recipe.VARIABLE_RATES_HZ
    try:
        return None if text is None else tuple(map(float, text.split(",")))
    except ValueError:
        raise InputError(
            f"--input-rate-hz {text!r}: give a number, comma-separated numbers, or 'variable'"
        ) from None


def resolve_spec(name: str) -> "pinglab.Spec":
    """Return the preset `name`, or the spec in that TOML file."""
    if name in PRESETS:
        return pinglab.ping_classifier(loop_strength=PRESETS[name])
    if (pinglab.runs.run.resolve_run_directory(name) / pinglab.runs.run.SETTINGS_FILE).is_file():
        raise InputError(
            f"SPEC = {name!r} is a run; give a preset or a TOML file, such as the one that "
            f"`pinglab spec {name} --out FILE` writes"
        )
    if not Path(name).exists():
        raise InputError(
            f"SPEC = {name!r} is neither a file nor a preset; {format_choices(name, PRESETS)}"
        )
    return pinglab.Spec.load(name)


def resolve_run(name: str) -> "pinglab.runs.Run | None":
    """Return the run `name`, or None for a preset or a TOML file."""
    is_run = name not in PRESETS and pinglab.runs.run.resolve_run_directory(name).is_dir()
    return pinglab.load_run(name) if is_run else None
