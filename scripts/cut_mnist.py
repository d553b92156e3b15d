"""Extract pinglab's bundled images from a directory of MNIST's four IDX files."""

import argparse
from pathlib import Path

from pinglab.data import mnist
from pinglab.data.splits import sample_dataset
from pinglab.io.npz_format import write_npz


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--out", type=Path, default=mnist.BUNDLED_PATH)
    arguments = parser.parse_args()

    training, test = (
        mnist.mnist_training(arguments.directory),
        mnist.mnist_test(arguments.directory),
    )
    if (len(training), len(test)) != (60_000, 10_000):
        parser.error(f"{arguments.directory} must hold all of MNIST: 60,000 and 10,000 images")
    pool = sample_dataset(training, mnist.POOL_SIZE)
    arrays = {}
    for name, dataset in {"pool": pool, "test": test}.items():
        arrays[f"{name}_images"] = dataset.images.reshape(-1, 28, 28)
        arrays[f"{name}_labels"] = dataset.labels.astype("uint8")
    write_npz(arguments.out, arrays, mnist.FORMAT_VERSION)
    print(f"Wrote {arguments.out}: {arguments.out.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
