"""The study at a scale that takes seconds, and measurement files that skip the training."""

from pinglab import Recipe, draw_weights
from pinglab.experiments.networks import Network, Scale
from pinglab.experiments.records import write_record
from pinglab.experiments.trained import TrainedNetwork

TINY = Scale(
    name="tiny",
    seeds=(42,),
    n_e=32,
    n_i=8,
    recipe=Recipe(epochs=2, batch_size=10, learning_rate=3e-3, validation_draws=1),
    training_images=20,
    validation_images=10,
    larger_training_images=30,
    test_images=10,
    n_streams=2,
    decoder_epochs=2,
    decoder_test_images=10,
)


def make_untrained_network(condition, scale=TINY, seed=42):
    """The input weights are scaled up, so that the cells fire at a trained network's rates."""
    weights = draw_weights(condition.build_spec(scale), seed)
    weights["w_in"] *= 4
    return TrainedNetwork(condition, {"best": weights, "final": weights}, seed, scale)


def write_network(directory, condition, measurements, seed=42, gradient="exact", scale=TINY):
    metadata = {
        "name": Network(condition, seed, gradient).name,
        "condition": condition.name,
        "seed": seed,
        "scale": scale.model_dump(mode="json"),
        "gradient": gradient,
        "asked_gradient": gradient,
    }
    write_record(directory, metadata, measurements)
