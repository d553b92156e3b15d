"""A digest of pinglab's source that ignores comments, docstrings and formatting.

It is the same on every machine and Python version:
`digest_sources(read_sources("pinglab.backends.torch", "pinglab.spec.sampling"))`.
"""

import ast
import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from pinglab.io.cache import get_cache_directory, write_cache_entry

# In a checkout, the last three are siblings of the first, and not inside it.
_PACKAGES = ("pinglab", "pinglab.backends", "pinglab.validation", "pinglab.experiments")


def read_sources(*included: str) -> dict[str, bytes]:
    """The content of the `included` modules and packages (by default, all), by module name."""
    paths = _find_modules()
    for name in included:
        if not any(_is_within(module, [name]) for module in paths):
            raise ModuleNotFoundError(f"pinglab has no module or package {name!r}", name=name)
    return {
        module: path.read_bytes()
        for module, path in paths.items()
        if _is_within(module, included or ["pinglab"])
    }


def digest_sources(sources: Mapping[str, bytes], excluded: tuple[str, ...] = ()) -> str:
    """The SHA-256 of `sources`, without the `excluded` modules and packages."""
    modules = sorted(item for item in sources.items() if not _is_within(item[0], excluded))
    # Parsing takes about a second, so the result is cached by the exact bytes.
    path = get_cache_directory() / "source" / _hash([Path(__file__).read_bytes(), modules])
    with suppress(OSError):
        if len(cached := path.read_bytes()) == len(path.name) and cached.isalnum():
            return cached.decode()
    digest = _hash([(name, _serialize(ast.parse(content))) for name, content in modules])
    write_cache_entry(path, digest)
    return digest


def _find_modules() -> dict[str, Path]:
    paths = {}
    for package in _PACKAGES:
        module_spec = find_spec(package)
        assert module_spec and module_spec.origin
        directory = Path(module_spec.origin).parent
        for path in directory.rglob("*.py"):
            names = path.relative_to(directory).with_suffix("").parts
            # Editors leave files such as ".#model.py", which cannot be imported.
            if all(map(str.isidentifier, names)):
                paths[".".join([package, *names])] = path
    return paths


def _is_within(module: str, packages: Iterable[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _serialize(node: object) -> object:
    """A syntax tree as nested lists. `ast.dump` and `ast.unparse` vary with the Python version."""
    match node:
        case ast.JoinedStr(values):  # Some 3.12 releases add empty strings to format specs.
            return ["f", [_serialize(item) for item in values if getattr(item, "value", 0) != ""]]
        case ast.Constant(value):
            return ["c", value]
        case ast.AST():  # Newer versions add fields that are None, empty or 0 by default.
            fields = ((name, _serialize(field)) for name, field in ast.iter_fields(node))
            return [type(node).__name__, [item for item in fields if item[1]]]
        case list():
            return [_serialize(item) for item in node if not _is_docstring(item)]
    return node


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
