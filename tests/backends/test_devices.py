import pytest
import torch

import pinglab
from pinglab.backends.torch import devices


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"name of {device}")


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("auto", ["cuda:0", "cuda:1"]),
        ("cuda", ["cuda:0", "cuda:1"]),
        ("cuda:1", ["cuda:1"]),
        ("cpu", ["cpu"]),
    ],
)
def test_list_devices_expands_to_every_gpu(two_gpus, device, expected):
    assert devices.list_devices(device) == expected


def test_list_devices_refuses_an_absent_gpu(two_gpus):
    with pytest.raises(pinglab.InputError, match=r"'cuda:2'.*auto, cpu, cuda, cuda:0, cuda:1"):
        devices.list_devices("cuda:2")


def test_auto_resolves_to_cpu_without_triton(two_gpus, monkeypatch):
    assert devices.resolve_device("auto") == "cuda"
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    assert devices.resolve_device("auto") == "cpu"
    assert devices.list_devices("auto") == ["cpu"]


def test_describe_device_names_the_gpu(two_gpus):
    assert devices.describe_device(torch.device("cuda:1")) == "cuda: name of cuda:1"
    assert devices.describe_device(torch.device("cpu")) == "cpu"
