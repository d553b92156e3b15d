"""Tests that need a CUDA GPU. They run only with `-m gpu`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton_checks
from general_graph import RECORD_ALL, assert_same, build_general_spec, make_input

import pinglab

pytestmark = pytest.mark.gpu


def build_full_size(batch, **options):
    """The study's network, driven so hard that its loop is active."""
    model = pinglab.compile(pinglab.ping_classifier(), device="cuda", **options)
    levels = np.random.default_rng(0).random((batch, 784))
    return model, pinglab.poisson(levels, rate_hz=50)


def compute_gradients(model, x):
    result = model(x)
    loss = result.logits.square().mean() + result.rate_hz("i").mean()
    return torch.autograd.grad(
        loss, [weights for weights in model.parameters() if weights.requires_grad]
    )


@pytest.mark.parametrize("name", triton_checks.CHECKS)
def test_gpu_kernels_match_eager(name):
    triton_checks.run_check(name, "cuda")


def test_gpu_eager_matches_the_cpu():
    spec = build_general_spec()
    models = (
        pinglab.compile(spec, engine="eager", dtype=torch.float64, device=device)
        for device in ("cpu", "cuda")
    )
    assert_same(*(model(make_input(spec), RECORD_ALL) for model in models))


def test_gpu_matches_the_cpu_engine_at_full_size():
    model, x = build_full_size(37, dtype=torch.float64)
    actual, spikes = compute_gradients(model, x), model(x, "spikes").spikes
    model.cpu()
    assert spikes["i"].n_spikes > 0
    assert spikes == model(x, "spikes").spikes
    for gradient, expected in zip(actual, compute_gradients(model, x), strict=True):
        assert (gradient.cpu() - expected).norm() <= 1e-9 * expected.norm()


def test_gpu_gradient_of_many_tiles_is_the_mean_of_replayed_graphs():
    model, levels = build_full_size(1)[0], np.random.default_rng(0).random((70, 784))

    def compute_row_gradients(rows):
        return compute_gradients(model, pinglab.poisson(levels[rows], 50, presentations=rows))

    by_chunk = [compute_row_gradients(rows) for rows in np.arange(70).reshape(10, 7)]
    for full_batch, *chunks in zip(compute_row_gradients(np.arange(70)), *by_chunk, strict=True):
        assert (torch.stack(chunks).mean(0) - full_batch).norm() <= 1e-4 * full_batch.norm()


def test_gpu_batch_never_synchronises():
    model, x = build_full_size(256)
    compute_gradients(model, x)
    compute_gradients(model, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        compute_gradients(model, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_gpu_gradients_are_bitwise_equal_under_concurrency():
    def run_on_new_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            network = build_full_size(256)
            return [gradient.cpu() for _ in range(3) for gradient in compute_gradients(*network)]

    serial = run_on_new_stream(0)
    with ThreadPoolExecutor(4) as threads:
        for concurrent in threads.map(run_on_new_stream, range(4)):
            torch.testing.assert_close(concurrent, serial, rtol=0, atol=0)


def test_gpu_traces_exceed_two_to_the_31_values():
    cells = pinglab.ConductanceLIF(name="e", size=4300, tonic_us={"ampa": 0.05})
    spec = pinglab.Spec(receptors=build_general_spec().receptors, populations=[cells])
    model = pinglab.compile(spec, device="cuda")
    trace = model(pinglab.silence(200, batch=256), "voltage").voltage["e"]
    assert trace.numel() > 2**31
    assert torch.equal(trace[:, -1], model(pinglab.silence(200), "voltage").voltage["e"][:, 0])


def test_gpu_marks_a_state_that_is_not_finite():
    model, x = build_full_size(2)
    model.weights["w_in"].data[:, 3] = torch.nan
    assert model(x).logits.isnan().all()


def test_gpu_eager_batch_fits_in_8_gb():
    model, x = build_full_size(256, engine="eager")
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    compute_gradients(model, x)
    assert torch.cuda.max_memory_allocated() - baseline_bytes < 8e9
