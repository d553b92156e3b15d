"""`pinglab train` and `pinglab evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pinglab
from pinglab.cli import options
from pinglab.cli.output import format_rates, print_result
from pinglab.errors import InputError


def train(
    name: options.SpecArgument,
    epochs: Annotated[int | None, Option(help="Total epochs.  [default: 50]")] = None,
    seed: Annotated[
        int | None, Option(help="Seed of the weights, order and input spikes.  [default: 42]")
    ] = None,
    data: Annotated[
        str,
        Option(
            metavar="SOURCE",
            help=f"pool (7,000 MNIST images, included), all (downloads MNIST), {options.DATA_HELP}",
        ),
    ] = "pool",
    read: options.Read = None,
    settings: options.Set = None,
    out: Annotated[Path | None, Option(help="Run directory.  [default: runs/SPEC-seedN]")] = None,
    batch_size: Annotated[int | None, Option(help="Images per step.  [default: 256]")] = None,
    learning_rate: Annotated[
        float | None, Option(help="AdamW step size.  [default: 0.0004]")
    ] = None,
    duration_ms: Annotated[
        float | None, Option(help="Presentation length.  [default: 200]")
    ] = None,
    input_rates_hz: options.InputRates = None,
    rate_ceiling_hz: Annotated[float | None, Option(help="Penalise rates above this.")] = None,
    rate_penalty: Annotated[
        float | None, Option(help="Rate penalty weight.  [default: 0.041]")
    ] = None,
    penalised_population: Annotated[
        str | None, Option(help="Population with the ceiling.  [default: e]")
    ] = None,
    training_images: options.TrainingImages = None,
    validation_images: options.ValidationImages = None,
    validation_draws: Annotated[
        int | None, Option(help="Encodings per validation image.  [default: 3]")
    ] = None,
    gradient: Annotated[
        str | None,
        Option(
            help="Through a frozen loop: exact, or rank-one, a faster approximation that is "
            "checked each epoch.  [default: exact]"
        ),
    ] = None,
    engine: options.Engine = "auto",
    dtype: options.Dtype = "float32",
    device: options.Device = "auto",
    reference: Annotated[
        Path | None, Option(help="A file from `validate --record`, for a machine without Brian2.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Validate a network, then train it on MNIST or your own data.

    Repeat a command to resume its run, or repeat it with more --epochs to extend it.
    --set also takes the recipe's fields, as in recipe.max_gradient_norm=2.
    """
    changes = options.parse_changes(settings)
    recipe_changes = pinglab.overrides.pop_section(changes, "recipe")
    spec = pinglab.override(options.resolve_spec(name), changes)
    recipe = pinglab.Recipe(
        **options.drop_unset(
            epochs=epochs,
            seed=seed,
            batch_size=batch_size,
            learning_rate=learning_rate,
            duration_ms=duration_ms,
            input_rates_hz=options.parse_rates(input_rates_hz),
            rate_ceiling_hz=rate_ceiling_hz,
            rate_penalty=rate_penalty,
            penalised_population=penalised_population,
            validation_draws=validation_draws,
            loop_gradient=gradient,
        )
    )
    for field in recipe.model_fields_set & recipe_changes.keys():
        raise InputError(f"recipe.{field} is set by both --set and its option; keep one")
    recipe = pinglab.override(recipe, recipe_changes)
    recipe.require_fits(spec)
    read_options = {"n_channels": spec.n_channels or None} | options.parse_read(read, data)
    splits = pinglab.data.load_splits(data, **read_options)
    splits = splits.limited(training_images, validation_images)
    if out is None:
        from pinglab.backends.torch.devices import resolve_device

        # Any setting but the epochs and the seed adds a digest if it differs from its default.
        device_type = resolve_device(device).partition(":")[0]
        candidates = [
            (name not in options.PRESETS or changes) and spec.digest(),
            recipe.model_dump(exclude={"epochs", "seed"}, exclude_defaults=True),
            (data != "pool" or training_images or validation_images) and splits.digest(),
            engine != "auto" and engine,
            dtype != "float32" and dtype,
            device_type != "cpu" and device_type,
        ]
        non_defaults = list(filter(None, candidates))
        suffix = f"-{options.digest_settings(non_defaults)}" if non_defaults else ""
        out = Path("runs") / f"{Path(name).stem}-seed{recipe.seed}{suffix}"
    run = pinglab.train(
        spec, out, recipe, splits, engine=engine, dtype=dtype, device=device, reference=reference
    )
    best, final = run.rows[run.epoch_of("best") - 1], run.rows[-1]
    result = {
        "run": run.path,
        "epochs": run.epochs_done,
        **run.provenance.model_dump(include={"engine", "dtype", "device"}),
        "gradient": run.gradient,
        "best": best,
        "final": final,
        "history": run.rows,
    }
    print_result(
        result,
        as_json,
        f"Validation accuracy: {final['val_accuracy']:.1f}% after epoch {final['epoch']}. "
        f"The lowest loss came after epoch {best['epoch']}, with {best['val_accuracy']:.1f}%.",
        f"Gradient: {run.gradient}",
        f"Run: {run.path}",
        f"Figure: {run.path / pinglab.runs.run.FIGURE_FILE}",
    )


def evaluate(
    path: Annotated[
        Path, Argument(metavar="RUN", help="A run, trained-loop-on or trained-loop-off.")
    ],
    checkpoint: options.Checkpoint = "best",
    data: Annotated[
        str | None,
        Option(
            metavar="SOURCE",
            help=f"pool (MNIST's test images, included), {options.DATA_HELP}  [default: the run's]",
        ),
    ] = None,
    read: options.Read = None,
    images: Annotated[
        int | None, Option(help="Test set size.  [default: 1000 of MNIST or IDX; all of others]")
    ] = None,
    duration_ms: options.RunDuration = None,
    input_rates_hz: options.InputRates = None,
    draws: Annotated[int, Option(help="Encodings of each image.")] = 1,
    seed: Annotated[int, Option(help="Seed of the encodings.")] = 0,
    batch_size: Annotated[int, Option(help="Images per batch.")] = 256,
    backend: options.Backend = "torch",
    engine: options.Engine = "auto",
    dtype: options.RunDtype = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Score a run on test images, with the input rates and duration that it was trained on."""
    run = pinglab.load_run(path)
    scores = pinglab.evaluate(
        run,
        data,
        checkpoint=checkpoint,
        read=options.parse_read(read, data or run.provenance.data_source),
        images=images,
        input_rates_hz=options.parse_rates(input_rates_hz),
        duration_ms=duration_ms,
        draws=draws,
        batch_size=batch_size,
        seed=seed,
        backend=backend,
        engine=engine,
        dtype=dtype,
        device=device,
    )
    image_count = scores.logits.shape[1]
    result = {
        "run": path,
        "checkpoint": checkpoint,
        "epoch": scores.epoch,
        "gradient": run.gradient,
        "engine": scores.engine,
        "images": image_count,
        "draws": draws,
        "duration_ms": scores.duration_ms,
        "input_rates_hz": scores.input_rates_hz,
        "accuracy": scores.accuracy,
        "loss": scores.loss,
        "rates_hz": scores.rates_hz,
    }
    print_result(
        result,
        as_json,
        f"Test accuracy: {scores.accuracy:.1f}%, with a loss of {scores.loss:.3f}, on "
        f"{image_count:,} images ({checkpoint} checkpoint, epoch {scores.epoch}, {scores.engine})",
        f"Gradient in training: {run.gradient}",
        format_rates(run.spec, scores.rates_hz),
    )
