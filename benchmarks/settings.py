"""The settings that every benchmark suite receives."""

from dataclasses import dataclass

from weights import Weights


@dataclass(frozen=True)
class Settings:
    weights: dict[str, Weights]  # by network
    name_filter: str  # a substring of the names of the cases to run
    include_peers: bool
    memory_gb: float  # the budget for a peer's batch
    # A rehearsal uses minimal sizes, so its metrics are meaningless.
    is_rehearsal: bool

    def is_selected(self, name: str) -> bool:
        return self.name_filter in name

    def get_size(self, full_size: int, rehearsal_size: int = 2) -> int:
        return rehearsal_size if self.is_rehearsal else full_size

    def get_min_seconds(self, full_seconds: float) -> float:
        return 0.0 if self.is_rehearsal else full_seconds
