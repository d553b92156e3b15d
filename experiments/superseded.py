"""Archive a result before a new one replaces it."""

from itertools import count
from pathlib import Path

SUPERSEDED_DIRECTORY = "superseded"


def move_to_superseded(path: Path, output_directory: Path) -> Path:
    """Move a file or directory of `output_directory` to the first free `superseded/NNNN/PATH`."""
    relative_path = path.relative_to(output_directory)
    root = output_directory / SUPERSEDED_DIRECTORY
    candidates = (root / f"{index:04d}" / relative_path for index in count(1))
    target = next(candidate for candidate in candidates if not candidate.exists())
    target.parent.mkdir(parents=True, exist_ok=True)
    return path.rename(target)
