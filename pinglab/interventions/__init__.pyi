# ruff: noqa: I001
from .rewiring import InsertProjection as InsertProjection, ScaleProjection as ScaleProjection
from .rewiring import rewire as rewire
from .streams import stream as stream
from .transmission import Delete as Delete, Insert as Insert, Replay as Replay
from .transmission import GroupJitter as GroupJitter, IndependentJitter as IndependentJitter
