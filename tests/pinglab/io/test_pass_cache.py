import pytest

from pinglab.io.cache import read_pass, write_pass

KEY = {"dtype": "float32", "versions": {"torch": "2.11"}}


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PINGLAB_CACHE_DIR", str(tmp_path))


def test_record_is_read_only_with_its_namespace_and_key():
    write_pass("gate", KEY, {"checks": ["spikes"]})
    assert read_pass("gate", dict(reversed(KEY.items()))) == {"checks": ["spikes"], "key": KEY}
    assert read_pass("gate", KEY | {"dtype": "float64"}) is None
    assert read_pass("self-test", KEY) is None


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b'{"key": {}}', b'{"key": {"dty'])
def test_corrupt_record_is_absent(tmp_path, content):
    write_pass("gate", KEY)
    (path,) = (tmp_path / "gate").iterdir()
    path.write_bytes(content)
    assert read_pass("gate", KEY) is None


def test_unwritable_cache_is_ignored(tmp_path):
    (tmp_path / "gate").touch()
    write_pass("gate", KEY)
    assert read_pass("gate", KEY) is None
