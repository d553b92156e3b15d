"""The output units in snnTorch, fed with spikes that another simulator produced."""

from pinglab.backends.snntorch.readout import Readout, ReadoutActivity

__all__ = ["Readout", "ReadoutActivity"]
