"""setuptools' build backend, with an editable install that type checkers and editors can follow.

backends/, experiments/ and validation/ install inside `pinglab`. In an editable install, setuptools
maps them with an import hook, which static tools cannot run. This backend adds symbolic links that
nest them as a wheel does, and a .pth file that exposes `pinglab` and no other directory.
"""

import base64
import hashlib
import tomllib
import zipfile
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

ROOT = Path(__file__).resolve().parents[1]
SEARCH_DIRECTORY = ROOT / "build" / "editable"


def create_links() -> None:
    """Link each package's installed location to its source directory."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    SEARCH_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for package, directory in sorted(settings["package-dir"].items()):
        link = SEARCH_DIRECTORY.joinpath(*package.split("."))
        if not link.is_symlink():
            target = (ROOT / directory).relative_to(link.parent.resolve(), walk_up=True)
            link.symlink_to(target, target_is_directory=True)


def build_editable(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    filename = build_meta.build_editable(wheel_directory, config_settings, metadata_directory)
    try:
        create_links()
    except FileExistsError:  # A copy in place of a link would hide edits to the source.
        raise
    except OSError as error:  # On a file system without links, the import hook still works.
        print(f"type checkers will not find this editable install: {error}")
    else:
        _add_file(Path(wheel_directory, filename), "pinglab.pth", f"{SEARCH_DIRECTORY}\n".encode())
    return filename


def _add_file(wheel_path: Path, name: str, content: bytes) -> None:
    with zipfile.ZipFile(wheel_path) as wheel:
        files = {member: wheel.read(member) for member in wheel.namelist()}
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
    [record] = (member for member in files if member.endswith(".dist-info/RECORD"))
    files[record] += f"{name},sha256={digest},{len(content)}\n".encode()
    with zipfile.ZipFile(wheel_path, "w") as wheel:
        for member, member_content in ({name: content} | files).items():
            wheel.writestr(member, member_content)


if __name__ == "__main__":
    create_links()
