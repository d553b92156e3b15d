"""The variables and files that a page's code assumes, and does not create.

Each function writes its page's files to the working directory and returns its variables. The
released version of a page gets the same ones, so remove nothing that it uses.
"""

import numpy as np
import torch
from release_fixtures import run_json_command

import pinglab

CHANNEL_COUNT = 96
ROW_COUNT = 20


def prepare_cli_page():
    run_json_command("simulate trained-loop-on --image 3 --record voltage:e --out recording.npz")
    return {}


def build_data_variables():
    generator = np.random.default_rng(0)
    spec = pinglab.ping_classifier(n_in=CHANNEL_COUNT, n_e=32, n_i=8, dt_ms=0.6)
    images, held_out = generator.random((2, ROW_COUNT, CHANNEL_COUNT))
    labels = np.arange(ROW_COUNT) % 2
    return {
        "pinglab": pinglab,
        "spec": spec,
        "model": pinglab.compile(spec),
        "x": pinglab.poisson(images[:2], dt_ms=spec.dt_ms),
        "images": images,
        "labels": labels,
        "held_out": held_out,
        "held_out_labels": labels,
        "splits": pinglab.Splits(
            pinglab.Dataset(images, labels), pinglab.Dataset(held_out, labels)
        ),
        "torch_dataset": torch.utils.data.TensorDataset(torch.tensor(images), torch.tensor(labels)),
        # One event per channel and presentation, in ms.
        "times": list(np.sort(generator.uniform(0, 190, images.shape))),
        "channels": [generator.permutation(CHANNEL_COUNT) for _ in labels],
    }


def prepare_data_page():
    variables = build_data_variables()
    labels = variables["labels"]
    header = ",".join(["label", *(f"pixel{index}" for index in range(CHANNEL_COUNT))])
    table = np.column_stack([labels, variables["images"]])
    for filename in ("digits.csv", "more_digits.csv"):
        np.savetxt(filename, table, fmt="%.4g", delimiter=",", header=header, comments="")
    np.savez(
        "trials.npz",
        times=np.concatenate(variables["times"]) / 1000,
        channels=np.concatenate(variables["channels"]),
        presentations=np.repeat(np.arange(ROW_COUNT), CHANNEL_COUNT),
        labels=labels,
    )
    return variables


def prepare_gpu_page():
    return {"pinglab": pinglab, "spec": pinglab.ping_classifier()}


def prepare_training_page():
    pinglab.train(pinglab.ping_classifier(), "runs/first", pinglab.Recipe(epochs=3))
    return {}


PREAMBLES = {
    "docs/cli.md": prepare_cli_page,
    "docs/data.md": prepare_data_page,
    "docs/gpu.md": prepare_gpu_page,
    "docs/training.md": prepare_training_page,
}
