"""Pydantic models as versioned TOML files."""

import tomllib
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel

from pinglab.errors import InputError
from pinglab.io.files import require_replaceable, write_atomically

MAX_FILE_BYTES = 2**27


def to_toml(description: BaseModel, format_version: int) -> str:
    fields = _drop_empty(description.model_dump())
    return tomli_w.dumps({"format_version": format_version, **fields})


def write_toml(path: str | Path, description: BaseModel, format_version: int) -> None:
    """Write `description`. An existing file is replaced only if it has the same kind's fields."""
    kind = type(description)
    require_replaceable(
        "path", Path(path), f"a {kind.__name__} file", lambda existing: _has_fields(existing, kind)
    )
    content = to_toml(description, format_version).encode()
    if len(content) > MAX_FILE_BYTES:
        raise InputError(
            f"{path} would exceed the limit of {MAX_FILE_BYTES >> 20} MiB; list fewer edges"
        )
    write_atomically(path, content)


def read_toml[Description: BaseModel](
    path: str | Path, kind: type[Description], format_version: int
) -> Description:
    """Read a description. Formats 1 to `format_version` are read; the default is 1."""
    try:
        fields = _parse_file(Path(path))
        version = fields.pop("format_version", 1)
        if version not in range(1, format_version + 1):
            raise InputError(
                f"format_version = {version!r}, but this pinglab reads {format_version}; "
                "upgrade pinglab"
            )
        return kind(**fields)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply; a spec needs three levels") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return tomllib.loads(content.decode("utf-8-sig"))


def _has_fields(path: Path, kind: type[BaseModel]) -> bool:
    """Whether the file's top-level keys are fields of `kind`, and include the required ones."""
    try:
        keys = _parse_file(path).keys() - {"format_version"}
    except (ValueError, RecursionError):
        return False
    required = {name for name, field in kind.model_fields.items() if field.is_required()}
    return required <= keys <= kind.model_fields.keys()


def _drop_empty(value: Any) -> Any:
    """`value` without empty tables, or the fields that are None, which TOML cannot store."""
    if isinstance(value, dict):
        return {key: _drop_empty(item) for key, item in value.items() if item not in (None, {})}
    if isinstance(value, tuple):
        return [_drop_empty(item) for item in value]
    return value
