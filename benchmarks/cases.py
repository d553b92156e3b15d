"""The cases that are timed in both pinglab and a peer simulator."""

from dataclasses import dataclass

import pinglab

STUDY_BATCH = 256
INPUT_RATE_HZ = 25.0

NETWORKS = {
    "loop-on": pinglab.ping_classifier(),
    "loop-off": pinglab.ping_classifier(loop_strength=0),
}


@dataclass(frozen=True)
class Case:
    name: str
    network: str  # a key of NETWORKS
    is_training: bool
    duration_ms: float = 200.0
    trains_loop: bool = False
    engine: str = "auto"  # pinglab's
    loop_gradient: str = "exact"
    device: str = "cpu"

    @property
    def spec(self) -> pinglab.Spec:
        if self.trains_loop:
            return pinglab.ping_classifier(train_loop=True)
        return NETWORKS[self.network]


EXACT = Case("Train loop-on, exact", "loop-on", True)
RANK_ONE = Case("Train loop-on, rank-one", "loop-on", True, loop_gradient="rank-one")
TRAINABLE_LOOP = Case("Train the loop too", "loop-on", True, trains_loop=True)
LOOP_OFF = Case("Train loop-off", "loop-off", True)
INFER = Case("Infer", "loop-on", False)
TRIAL = Case("One 1-s trial", "loop-on", False, duration_ms=1000.0)
