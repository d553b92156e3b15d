# ruff: noqa: I001
from .connectivity import Edges as Edges, FixedInDegree as FixedInDegree
from .connectivity import FixedProbability as FixedProbability
from .distributions import Constant as Constant, Given as Given, Normal as Normal
from .distributions import Uniform as Uniform
from .populations import ConductanceLIF as ConductanceLIF, Input as Input, OutputLIF as OutputLIF
from .populations import Population as Population
from .presets import ping_classifier as ping_classifier
from .projections import Projection as Projection, Receptor as Receptor
from .spec import Spec as Spec
from .weights import draw_weights as draw_weights
