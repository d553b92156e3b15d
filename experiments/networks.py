"""The study's 90 networks: six groups of conditions, each at three seeds, and their scales.

Conditions compare by value, so the one that four groups share is trained once per seed.
"""

from dataclasses import dataclass

from pinglab import Spec, ping_classifier
from pinglab.arguments.frozen import Frozen
from pinglab.data import Splits, mnist_splits, mnist_training
from pinglab.errors import InputError
from pinglab.io.safetensors_format import digest_arrays
from pinglab.recipe import VARIABLE_RATES_HZ, Recipe

_MNIST_DIGEST = "37b2f8173bc0859bbcdb1b299b3b3ab7a705b1c6c64c5522de980ce62660b8ae"


class Scale(Frozen):
    """A size of the study, by default the paper's. An image count of None is the entire split."""

    name: str
    seeds: tuple[int, ...] = (42, 43, 44)
    n_e: int = 1024
    n_i: int = 256
    recipe: Recipe = Recipe()
    training_images: int | None = None
    validation_images: int | None = None
    # TR01 and the decoder use this many of the bundled images instead of all of MNIST. So does
    # TR06, which learns slowly from its weak inputs.
    larger_training_images: int | None = None
    test_images: int = 1000
    n_streams: int = 40
    decoder_epochs: int = 50
    decoder_test_images: int = 5000

    @property
    def needs_all_mnist(self) -> bool:
        return self.larger_training_images is None


PAPER = Scale(name="paper")
# Small batches and a higher learning rate compensate for the few presentations.
QUICK = Scale(
    name="quick",
    seeds=(42,),
    recipe=Recipe(epochs=4, batch_size=12, learning_rate=1e-3, validation_draws=1),
    training_images=480,
    validation_images=300,
    larger_training_images=1200,
    test_images=200,
    n_streams=20,
    decoder_epochs=20,
    decoder_test_images=500,
)
SCALES = {scale.name: scale for scale in (QUICK, PAPER)}


@dataclass(frozen=True)
class Condition:
    """A training condition. The defaults are the unpenalised loop-on classifier.

    Attributes
    ----------
    loop_strength, train_loop, tau_gaba_ms, dt_ms
        Arguments of `ping_classifier`.
    ceiling_hz
        The recipe's `rate_ceiling_hz`.
    variable_rate, all_mnist
        Whether to train at `VARIABLE_RATES_HZ` with a count readout, and on all of MNIST.
    """

    loop_strength: float = 1.0
    train_loop: bool = False
    tau_gaba_ms: float = 6.0
    dt_ms: float = 0.1
    ceiling_hz: float | None = None
    variable_rate: bool = False
    all_mnist: bool = False

    @property
    def architecture(self) -> str:
        return "loop-on" if self.loop_strength else "loop-off"

    @property
    def has_frozen_loop(self) -> bool:
        return self.loop_strength > 0 and not self.train_loop

    @property
    def name(self) -> str:
        words = [
            f"trained-loop-{self.loop_strength:g}" if self.train_loop else self.architecture,
            self.tau_gaba_ms != Condition.tau_gaba_ms and f"tau-{self.tau_gaba_ms:g}",
            self.dt_ms != Condition.dt_ms and f"dt-{self.dt_ms:g}",
            self.ceiling_hz and f"ceiling-{self.ceiling_hz:g}",
            self.variable_rate and "variable-rate",
            self.all_mnist and "all-mnist",
        ]
        return "-".join(str(word) for word in words if word)

    def uses_all_mnist(self, scale: Scale) -> bool:
        return self.all_mnist and scale.needs_all_mnist

    def load_images(self, scale: Scale, data_source: str) -> Splits:
        """Load the training and validation images. Only all of MNIST comes from `data_source`."""
        if self.uses_all_mnist(scale):
            return mnist_splits(data_source)
        is_larger = self.all_mnist or self.variable_rate
        image_count = scale.larger_training_images if is_larger else scale.training_images
        return mnist_splits("pool").limited(image_count, scale.validation_images)

    def build_spec(self, scale: Scale) -> Spec:
        """Build the classifier with the population sizes of `scale`."""
        return ping_classifier(
            n_e=scale.n_e,
            n_i=scale.n_i,
            dt_ms=self.dt_ms,
            tau_gaba_ms=self.tau_gaba_ms,
            loop_strength=self.loop_strength,
            readout="count" if self.variable_rate else "mean",
            train_loop=self.train_loop,
        )


LOOP_ON, LOOP_OFF = Condition(), Condition(loop_strength=0.0)
TR01 = tuple(Condition(loop_strength=strength, all_mnist=True) for strength in (1.0, 0.0))
TR02 = tuple(
    Condition(loop_strength=strength, ceiling_hz=hz)
    for hz in (None, 25.0, 10.0, 5.0, 2.5, 1.0)
    for strength in (1.0, 0.0)
)
TR03 = tuple(Condition(tau_gaba_ms=ms) for ms in (4.5, 6.0, 9.0, 12.0, 18.0, 27.0))
TR04 = tuple(Condition(dt_ms=ms) for ms in (0.05, 0.1, 0.2, 0.3, 0.6))
TR05 = (
    LOOP_ON,
    *(Condition(loop_strength=strength, train_loop=True) for strength in (1.0, 0.1, 0.0)),
)
TR06 = (Condition(variable_rate=True),)
GROUPS = {"TR01": TR01, "TR02": TR02, "TR03": TR03, "TR04": TR04, "TR05": TR05, "TR06": TR06}
# In training order: those that most figures need first, and the slowest last.
CONDITIONS = {
    condition.name: condition
    for condition in (LOOP_ON, LOOP_OFF, *TR06, *TR02, *TR03, *TR04, *TR05, *TR01)
}


@dataclass(frozen=True)
class Network:
    """A condition at one seed, trained with the "exact" or the "rank-one" gradient."""

    condition: Condition
    seed: int
    gradient: str = "exact"

    @property
    def name(self) -> str:
        suffix = "" if self.gradient == "exact" else f"-{self.gradient}"
        return f"{self.condition.name}-seed{self.seed}{suffix}"

    def build_recipe(self, scale: Scale) -> Recipe:
        """Build the recipe of `scale` with this network's seed, gradient and condition."""
        recipe = scale.recipe.replace(
            seed=self.seed, rate_ceiling_hz=self.condition.ceiling_hz, loop_gradient=self.gradient
        )
        if self.condition.variable_rate:
            return recipe.replace(input_rates_hz=VARIABLE_RATES_HZ)
        return recipe


def require_mnist(data_source: str) -> None:
    """Download or read MNIST's training set, and raise `InputError` if it has other images."""
    training = mnist_training(data_source)
    if digest_arrays({"images": training.images, "labels": training.labels}) != _MNIST_DIGEST:
        raise InputError(
            f"data = {data_source!r} has {len(training):,} training images that are not MNIST's "
            "60,000; give a directory of its IDX files, or 'all' to download them"
        )
