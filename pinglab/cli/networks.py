"""The commands that run, validate or print one network: `simulate`, `validate` and `spec`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import pinglab
from pinglab.cli import options
from pinglab.cli.output import format_rates, format_table, print_note, print_result
from pinglab.errors import InputError, require_choice
from pinglab.io.files import require_directory_path, require_replaceable, write_atomically

_PLOT_DIRECTORY = Path("validation-failures")
_TITLES = {
    "float64": "Largest errors in float64, against Brian2, snnTorch and autograd",
    "float32": "Largest errors in float32, against eager in float64",
}
_COLUMNS = {
    "spikes": "Spikes",
    "differing_spikes": "Differ",
    "voltage_mv": "mV",
    "conductance_us": "µS",
    "gradient": "Gradient",
}


def simulate(
    name: options.NetworkArgument,
    backend: options.Backend = "torch",
    duration_ms: options.RunDuration = None,
    input_rate_hz: Annotated[
        float | None, Option(help="Rate of a channel or full pixel.  [default: the run's, or 25]")
    ] = None,
    image: Annotated[
        int | None, Option(help="Present this row of --data, of the run's test data, or of MNIST.")
    ] = None,
    data: options.Data = None,
    read: options.Read = None,
    settings: options.Set = None,
    presentations: Annotated[int, Option(help="Draws of the input, or rows of --data.")] = 1,
    seed: Annotated[int, Option(help="Seed of the input spikes and any drawn weights.")] = 42,
    checkpoint: options.Checkpoint = "best",
    out: Annotated[Path | None, Option(help="Save the recording to this .npz file.")] = None,
    record: Annotated[
        list[str] | None, Option(help="Also save voltage, conductance or voltage:NAME. Repeatable.")
    ] = None,
    raster: Annotated[
        Path | None, Option(help="Draw the first presentation to this .png, .pdf or .svg.")
    ] = None,
    overwrite: options.Overwrite = False,
    engine: options.Engine = "auto",
    dtype: options.RunDtype = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Run a network on Poisson input or your own data, and print its firing rates."""
    if record and out is None:
        raise InputError(f"--record {record[0]} needs an output file; add --out FILE.npz")
    run = options.resolve_run(name)
    if data is None and image is not None and run is not None:
        data = _get_run_source(run)
    _require_output_paths(out, raster, overwrite, _list_input_files(name, run), data)
    spec, weights = _load_network(name, run, checkpoint, settings)

    from pinglab.data.labelled import DEFAULT_RATE_HZ
    from pinglab.data.stimulus import Stimulus

    read_options = options.parse_read(read, data)
    fields = options.drop_unset(duration_ms=duration_ms, input_rate_hz=input_rate_hz, image=image)
    fields |= {"presentations": presentations, "seed": seed}
    if run is None:
        stimulus = Stimulus(**fields)
    else:
        stimulus, read_options = run.resolve_inputs(data, read_options, **fields)
        dtype = run.resolve_dtype(dtype, backend)
    read_options = {"n_channels": spec.n_channels or None} | read_options
    dataset, has_labels = _load_data(data, read_options, try_labels=image is not None)
    is_poisson = dataset is None or dataset.is_random
    if input_rate_hz is None and not is_poisson:
        stimulus = stimulus.replace(input_rate_hz=DEFAULT_RATE_HZ)  # Events have no rate.
    elif input_rate_hz is None and run is not None and len(set(run.recipe.input_rates_hz)) > 1:
        print_note(
            f"{name} was trained on several input rates; this is the highest, "
            f"{stimulus.input_rate_hz:g} Hz. Choose another with --input-rate-hz"
        )
    selection, encoding_note = stimulus.select(spec, dataset)
    if encoding_note:
        print_note(encoding_note)

    import torch

    x = stimulus.spikes(spec, selection)
    model = pinglab.compile(spec, backend, engine, seed, weights, dtype, device)
    output_paths = [path for path in (out, raster) if path]
    for path in output_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        result = model(x, record=["spikes", *(record or [])] if output_paths else []).numpy()
    if out:
        pinglab.save_recording(out, result, overwrite=overwrite)
    if raster:
        _draw_raster(result.spikes, raster)

    spike_counts = {key: int(counts.sum(dtype=float)) for key, counts in result.counts.items()}
    total_s = presentations * result.duration_ms / 1000
    rates_hz = {key: n / spec.population(key).size / total_s for key, n in spike_counts.items()}
    label = int(selection.labels[0]) if selection is not None and has_labels else None
    summary = {
        "backend": backend,
        "engine": result.engine,
        "duration_ms": result.duration_ms,
        "input_rate_hz": stimulus.input_rate_hz if is_poisson else None,
        "presentations": presentations,
        "rates_hz": rates_hz,
        "spikes": spike_counts,
        "logits": result.logits.tolist(),
        "label": label,
        "recording": out,
        "raster": raster,
    }
    lines = [f"Wrote {path}" for path in output_paths]
    if image is not None and spec.outputs:
        line = f"Test image {image} is classified as {result.logits.mean(0).argmax()}"
        lines.insert(0, line if label is None else f"{line}; its label is {label}")
    title = f"{presentations} × {result.duration_ms:g} ms on {result.engine}"
    if dataset is not None and image is None:
        title += f": the first {presentations:,} of {len(dataset):,} in {data}"
    print_result(summary, as_json, title, format_rates(spec, rates_hz), *lines)


def validate(
    name: Annotated[
        str | None,
        Argument(
            metavar="[SPEC | RUN]",
            help="loop-on, loop-off, a TOML file or a run.  [default: the built-in networks]",
        ),
    ] = None,
    checkpoint: options.Checkpoint = "best",
    seed: Annotated[int, Option(help="Seed of the stimulus and of untrained weights.")] = 42,
    record: Annotated[
        Path | None, Option(help="Write a record for training without Brian2.")
    ] = None,
    plots: Annotated[Path, Option(help="Directory for plots of failures.")] = _PLOT_DIRECTORY,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Compare the engines with Brian2 and snnTorch."""
    if record is not None and name is None:
        raise InputError("--record needs a SPEC or RUN, since a record applies to one spec")
    if record is not None and (record.is_dir() or not record.parent.is_dir()):
        raise InputError(f"--record {record}: must name a file in an existing directory")
    require_directory_path("--plots", plots)
    spec, weights = None, None
    if name is not None:
        spec, weights = _load_network(name, options.resolve_run(name), checkpoint, settings)
    elif settings:
        raise InputError("--set needs a SPEC or RUN to change; name one")
    if record is not None:
        is_reference = pinglab.validation.records.is_reference
        require_replaceable("--record", record, "a validation record", is_reference)
    report = pinglab.validate(spec, weights, seed=seed, progress=print_note)
    blocks = []
    for dtype, title in _TITLES.items():
        rows = [
            _format_row(case.name, checks)
            for case in report.cases
            if (checks := [check for check in case.checks if check.dtype == dtype])
        ]
        if rows:
            blocks += [title, format_table(["Network", *_COLUMNS.values(), ""], rows), ""]
    caveats = [f"Note, {case.name}: {text}" for case in report.cases for text in case.caveats]
    print_result(report.to_dict(), as_json, *blocks, *caveats, str(report))
    if not report.passed:
        if as_json:
            print_note(str(report))
        for path in report.save_plots(plots):
            print_note(f"Plotted {path}")
        raise Exit(1)
    if record is not None and spec is not None:
        pinglab.validation.save_reference(spec, record, weights)
        print_note(f"Wrote {record}")


def spec(
    name: options.NetworkArgument,
    out: Annotated[Path | None, Option(help="Write the spec to this new file.")] = None,
    settings: options.Set = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Print a spec as TOML, as a starting point for your own network."""
    from pinglab.io.toml_format import to_toml
    from pinglab.spec.spec import FORMAT_VERSION

    run = options.resolve_run(name)
    original = options.resolve_spec(name) if run is None else run.spec
    network = pinglab.override(original, options.parse_changes(settings))
    text = to_toml(network, FORMAT_VERSION)
    if out is not None:
        # A different spec at `out` may contain the user's edits.
        require_output = _make_output_check(overwrite, _list_input_files(name, run))
        require_output("--out", out, "this spec", lambda path: path.read_bytes() == text.encode())
        write_atomically(out, text)
        print_note(f"Wrote {out}")
    if as_json:
        print(network.model_dump_json(indent=2))
    elif out is None:
        print(text, end="")


def _load_network(
    name: str, run: "pinglab.runs.Run | None", checkpoint: str, settings: list[str] | None
) -> "tuple[pinglab.Spec, dict[str, Any] | None]":
    """Return the spec after `--set`, and a run's weights. `run` is `resolve_run(name)`."""
    require_choice("checkpoint", checkpoint, pinglab.runs.run.CHECKPOINTS)
    original = options.resolve_spec(name) if run is None else run.spec
    spec = pinglab.override(original, options.parse_changes(settings))
    if run is None:
        return spec, None
    weights = run.weights(checkpoint)
    unchanged = pinglab.overrides.select_unchanged_weights(weights, run.spec, spec)
    for projection in sorted(weights.keys() - unchanged.keys()):
        print_note(f"{projection} is redrawn, since --set changes its distribution or shape")
    return spec, unchanged


def _list_input_files(name: str, run: "pinglab.runs.Run | None") -> list[Path]:
    """List the files of a SPEC or RUN argument, which no output may replace."""
    if run is not None:
        return run.list_files()
    return [] if name in options.PRESETS else [Path(name)]


def _get_run_source(run: "pinglab.runs.Run") -> str:
    """Return the source of `--image` for a run, when there is no `--data`."""
    source = run.provenance.data_source
    if source is None:
        raise InputError(
            f"--image needs data, and {run.path} was trained on arrays given in Python; add "
            "--data PATH, or --data pool for MNIST"
        )
    if not pinglab.data.sources.has_test_split(source):
        print_note(f"{source} has no test split, so --image is a row of the run's training data")
    return source


def _make_output_check(overwrite: bool, inputs: list[Path]) -> partial[None]:
    return partial(
        require_replaceable, overwrite=overwrite, overwrite_option="--overwrite", inputs=inputs
    )


def _require_output_paths(
    out: Path | None, raster: Path | None, overwrite: bool, inputs: list[Path], data: str | None
) -> None:
    """Refuse an output path before the simulation, whose result would otherwise be lost."""
    from pinglab.simulation.result import is_recording

    if data is not None:
        source = Path(data).expanduser()
        inputs = [*inputs, source]
        # A recording is never data, so one in the data directory may be replaced.
        if out is not None and source.is_dir() and out.is_file() and not is_recording(out):
            inputs += source.glob("*.[nN][pP][zZ]")
    require_output = _make_output_check(overwrite, inputs)
    if out is not None:
        require_choice(f"--out {out}: suffix", out.suffix.lower(), [".npz"])
        require_output("--out", out, "a pinglab recording", is_recording)
    if raster is not None:
        from pinglab.plots.figures import FIGURE_METADATA, RASTER_CREATOR, has_creator

        suffixes = [f".{name}" for name in FIGURE_METADATA]
        require_choice(f"--raster {raster}: suffix", raster.suffix.lower(), suffixes)
        is_raster = partial(has_creator, creator=RASTER_CREATOR)
        require_output("--raster", raster, "a raster that pinglab drew", is_raster)


def _draw_raster(spikes: "dict[str, pinglab.Spikes]", path: Path) -> None:
    from matplotlib.figure import Figure

    from pinglab.plots.figures import RASTER_CREATOR, write_figure

    with pinglab.plots.style():
        figure = Figure(figsize=(8, 3.5))
        pinglab.plots.raster(figure.subplots(), spikes)
        write_figure(figure, path, RASTER_CREATOR)


def _load_data(
    source: str | None, read_options: dict[str, Any], try_labels: bool
) -> "tuple[pinglab.data.Labelled | None, bool]":
    """Return the data set, if any, and whether `try_labels` found labels in it."""
    if source is None:
        return None, try_labels  # `--image` then presents MNIST.
    if try_labels:
        # Any error but missing labels is raised again below.
        with suppress(InputError):
            return pinglab.data.load_dataset(source, **read_options), True
    return pinglab.data.load_dataset(source, need_labels=False, **read_options), False


def _format_row(name: str, checks: "list[pinglab.validation.Check]") -> list[str]:
    """Format the largest errors of one network's checks in one dtype."""
    row = [name]
    for key in _COLUMNS:
        values = [check.measured[key] for check in checks if key in check.measured]
        row.append(format(max(values), "," if key.endswith("spikes") else ".0e") if values else "–")
    return [*row, "ok" if all(check.passed for check in checks) else "FAILED"]
