"""Train a PING classifier on Fashion-MNIST, and score each class.

    sudo apt install dataset-fashion-mnist
    python examples/fashion_mnist.py /usr/share/datasets/fashion-mnist

Any directory with the four IDX files works. Fashion-MNIST is by Xiao, Rasul and Vollgraf.
"""

from pathlib import Path

import numpy as np
import typer

import pinglab
from pinglab.data import load_dataset, load_splits

GARMENTS = "T-shirt trousers pullover dress coat sandal shirt sneaker bag boot".split()  # noqa: SIM905


def main(
    directory: Path,
    out: Path = Path("runs/fashion"),
    epochs: int = 3,
    images: int = 6300,
    e_cells: int = 1024,
    duration_ms: float = 200.0,
) -> None:
    spec = pinglab.ping_classifier(n_e=e_cells, n_i=e_cells // 4)
    # Garments have about twice as many active pixels as digits, so the rate is halved.
    recipe = pinglab.Recipe(epochs=epochs, duration_ms=duration_ms, input_rates_hz=12.5)
    data = load_splits(directory).limited(images, max(images // 9, 1))
    run = pinglab.train(spec, out, recipe, data)

    test = load_dataset(directory)
    scores = pinglab.evaluate(run, test)
    print(f"{scores.accuracy:.1f}% of {len(test)} test images, E at {scores.rates_hz['e']:.1f} Hz")
    is_correct = scores.logits[0].argmax(1) == test.labels
    for label in np.unique(test.labels):
        print(f"{GARMENTS[label]:>10} {100 * is_correct[test.labels == label].mean():5.1f}%")


if __name__ == "__main__":
    typer.run(main)
