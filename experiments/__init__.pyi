# The documented modules, which load on first use.

from . import jobs as jobs
from . import networks as networks
from . import plan as plan
from . import reproduce as reproduce
from . import study as study
from . import sweeps as sweeps
