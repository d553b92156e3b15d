"""A network as data: populations, projections, connectivity, distributions and seeded draws."""

from pinglab.spec.connectivity import Edges, FixedInDegree, FixedProbability
from pinglab.spec.distributions import Constant, Given, Normal, Uniform
from pinglab.spec.populations import ConductanceLIF, Input, OutputLIF, Population
from pinglab.spec.presets import ping_classifier
from pinglab.spec.projections import Projection, Receptor
from pinglab.spec.spec import Spec
from pinglab.spec.weights import draw_weights

__all__ = [
    "ConductanceLIF",
    "Constant",
    "Edges",
    "FixedInDegree",
    "FixedProbability",
    "Given",
    "Input",
    "Normal",
    "OutputLIF",
    "Population",
    "Projection",
    "Receptor",
    "Spec",
    "Uniform",
    "draw_weights",
    "ping_classifier",
]
