import pytest

from pinglab.io.source_digest import digest_sources, read_sources

MODEL = b"""
from pinglab.gain import GAIN
from pinglab.slow import step
def scale(x):
    return GAIN * step(x)
"""
SOURCES = {
    "pinglab.gain": b"GAIN = 2",
    "pinglab.slow": b"def step(x): return x",
    "pinglab.fast": b"def step(x): return 2 * x",
    "pinglab.model": MODEL,
}


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PINGLAB_CACHE_DIR", str(tmp_path))


def test_every_package_is_read_recursively():
    assert read_sources().keys() >= {
        "pinglab.data.events",
        "pinglab.backends.torch.fused.cpu.step",
        "pinglab.training.trainer",
        "pinglab.experiments.sweeps.points",
    }


def test_only_included_modules_and_packages_are_read():
    sources = read_sources("pinglab.backends.torch.fused", "pinglab.errors")
    assert {"pinglab.errors", "pinglab.backends.torch.fused.cpu.step"} <= sources.keys()
    assert all(name == "pinglab.errors" or ".fused." in name for name in sources)


def test_unknown_included_name_raises():
    with pytest.raises(ModuleNotFoundError, match=r"pinglab\.error'"):
        read_sources("pinglab.error")


def test_comments_docstrings_and_formatting_are_ignored():
    edited = MODEL.replace(b"(x):\n", b'( x ):  # Comment.\r\n    """Docstring."""\n')
    assert digest_sources(SOURCES | {"pinglab.model": edited}) == digest_sources(SOURCES)


@pytest.mark.parametrize(
    "change",
    [
        {"pinglab.gain": b"GAIN = 3"},
        {"pinglab.gain": b"GAIN = 2.0"},
        {"pinglab.slow": SOURCES["pinglab.fast"], "pinglab.fast": SOURCES["pinglab.slow"]},
        {"pinglab.model": MODEL.replace(b"*", b"/")},
        {"pinglab.model": MODEL.replace(b"pinglab.slow", b"pinglab.fast")},
    ],
)
def test_changed_value_operator_or_implementation_changes_digest(change):
    assert digest_sources(SOURCES | change) != digest_sources(SOURCES)
    assert digest_sources(SOURCES | change, (*change,)) == digest_sources(SOURCES, (*change,))


def test_truncated_cache_entry_is_recomputed(tmp_path):
    expected = digest_sources(SOURCES)
    (entry,) = (tmp_path / "source").iterdir()
    entry.write_text(expected[:10])
    assert digest_sources(SOURCES) == expected
