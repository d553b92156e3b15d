# The documented modules, which load on first use.

from . import model as model
