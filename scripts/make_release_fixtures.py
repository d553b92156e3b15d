"""Write the files of tests/fixtures/release-1 to a new directory.

Run this with an editable install of release 1 (commit 8ef2005), never with later code:

    PYTHONPATH=tests/support python scripts/make_release_fixtures.py OUTPUT_DIRECTORY
"""

import os
import shutil
import signal
import sys
from pathlib import Path

import doc_pages
import golden_values
import h5py
import numpy as np
import release_fixtures as fixtures
import tomli_w

import pinglab

CLASS_NAMES = ("low", "middle", "high")
CHANNEL_COUNT = 12


def write_specs() -> None:
    golden_values.build_general_spec().save("general.toml")
    for name, sizes, max_weight in [
        ("classifier", (CHANNEL_COUNT, 6, 2, 3), 0.25),
        ("mnist", (784, 3, 1, 10), 0.04),
    ]:
        spec = pinglab.ping_classifier(*sizes, dt_ms=0.6, damping=1000)
        spec.with_projection("w_in", init=pinglab.Uniform(high=max_weight)).save(f"{name}.toml")


def write_manual() -> None:
    """Store the code blocks of the pages in the checkout that pinglab is imported from."""
    pages = doc_pages.read_pages(Path(pinglab.__file__).resolve().parents[1])
    document = {page: [block._asdict() for block in blocks] for page, blocks in pages.items()}
    Path("manual.toml").write_text(tomli_w.dumps(document, multiline_strings=True), "utf-8")


def write_lines(path: str, lines: list[str]) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(lines) + "\n")


def write_data(split: str, row_count: int, generator: np.random.Generator) -> None:
    """Write one split of a three-class task as pixels, as CSV events and as HDF5 events."""
    labels = np.arange(row_count) % 3
    mask = np.arange(CHANNEL_COUNT) % 3 == labels[:, None]
    pixels = mask * generator.integers(150, 256, mask.shape)
    pixels[0, 0] = 255
    header = ",".join(["label", *(f"pixel{index}" for index in range(CHANNEL_COUNT))])
    rows = [",".join(map(str, row)) for row in np.column_stack([labels, pixels])]
    write_lines(f"data/pixels/{split}.csv", [header, *rows])

    # Some events follow the 30 ms presentation, and some share a channel and a timestep.
    times_s = np.sort(generator.uniform(0, 0.033, (row_count, 24)).round(5))
    channels = labels[:, None] + 3 * generator.integers(0, 4, times_s.shape)
    rows = [
        f"{trial},{CLASS_NAMES[labels[trial]]},{time_s:.5f},{channel}"
        for trial in generator.permutation(row_count)
        for time_s, channel in zip(times_s[trial], channels[trial], strict=True)
    ]
    write_lines(f"data/events/{split}.csv", ["trial,label,time,neuron", *rows])

    Path("data/heidelberg").mkdir(exist_ok=True)
    with h5py.File(f"data/heidelberg/{split}.h5", "w") as file:
        file["labels"] = labels.astype(np.uint16)
        for key, values, dtype in [("times", times_s, "float32"), ("units", channels, "uint16")]:
            dataset = file.create_dataset(f"spikes/{key}", (row_count,), h5py.vlen_dtype(dtype))
            for index, row in enumerate(values):
                dataset[index] = row.astype(dtype)


def interrupt_unfinished_run(event: str, arguments: tuple) -> None:
    """Audit hook: raise SIGINT when an unfinished run saves the response of its next epoch."""
    pattern = f"unfinished/*/responses/epoch-{fixtures.COMPLETED_EPOCH_COUNT + 1:04d}.npz"
    if event == "os.rename" and Path(arguments[1]).match(pattern):
        signal.raise_signal(signal.SIGINT)


def write_runs() -> dict[str, dict[str, np.ndarray]]:
    """Write the stored runs, and return their expected values by group."""
    groups = {}
    sys.addaudithook(interrupt_unfinished_run)
    for name, command in fixtures.TRAIN_COMMANDS.items():
        command = f"{command} --epochs {fixtures.EPOCH_COUNT}"
        fixtures.run_json_command(f"{command} --out uninterrupted")
        groups[f"uninterrupted/{name}"] = fixtures.flatten_run(pinglab.load_run("uninterrupted"))
        shutil.rmtree("uninterrupted")

        directory = f"unfinished/{name}"
        exit_status, _ = fixtures.run_command(f"{command} --out {directory}")
        if exit_status != 130:
            raise RuntimeError(f"{directory}: expected exit status 130, got {exit_status}")
        groups[directory] = fixtures.flatten_run(pinglab.load_run(directory))
        groups[f"evaluation/{name}"] = fixtures.evaluate_run(name, directory)

    command = fixtures.TRAIN_COMMANDS["csv-intensities"]
    fixtures.run_json_command(f"{command} --epochs {fixtures.COMPLETED_EPOCH_COUNT} --out finished")
    groups["finished"] = fixtures.flatten_run(pinglab.load_run("finished"))
    return groups


def save_groups(filename: str, groups: dict[str, dict[str, np.ndarray]]) -> None:
    arrays = {f"{group}/{key}": groups[group][key] for group in groups for key in groups[group]}
    np.savez_compressed(filename, allow_pickle=False, **arrays)


def main() -> None:
    output_directory = Path(sys.argv[1]).resolve()
    output_directory.mkdir(parents=True)
    os.chdir(output_directory)

    computations = golden_values.EXACT_GROUPS | golden_values.SIMULATED_GROUPS
    save_groups("golden.npz", {group: compute() for group, compute in computations.items()})

    write_manual()
    write_specs()
    generator = np.random.default_rng(0)
    write_data("train", 30, generator)
    write_data("test", 12, generator)
    groups = write_runs()
    groups["spec"] = {"digest": np.array(pinglab.Spec.load("general.toml").digest())}
    fixtures.run_json_command(f"{fixtures.SIMULATE_COMMAND} --out recording.npz")
    groups["recording"] = golden_values.flatten_activity(pinglab.load_recording("recording.npz"))
    save_groups("expected.npz", groups)
    fixtures.run_json_command(fixtures.SWEEP_COMMAND)
    fixtures.run_json_command("validate classifier.toml --record reference.json")

    for path in Path().rglob("run.toml"):
        text = path.read_text().replace(str(output_directory), fixtures.DIRECTORY_PLACEHOLDER)
        path.write_text(text)


if __name__ == "__main__":
    main()
