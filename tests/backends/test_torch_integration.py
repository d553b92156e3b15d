"""The model under autocast, `torch.compile`, weight averaging, DDP and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from distributed_checks import check_gradient_reduction
from general_graph import RECORD_ALL, assert_same, build_varied_spec, make_input

import pinglab
from pinglab.backends.torch.threads import use_one_thread

ENGINES = ("eager", "fused")
SPEC = build_varied_spec(21, 5)
X = make_input(SPEC, duration_ms=12)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("engine", ENGINES)
def test_autocast_changes_neither_the_simulation_nor_its_gradient(engine, device):
    model, results = pinglab.compile(SPEC, engine=engine, device=device), []
    for enabled in (False, True):
        with torch.autocast(device, torch.bfloat16, enabled):
            result = model(X, RECORD_ALL)
            weights = [model.weights[name] for name in ("ear_e", "i_e", "eye_e")]
            results.append((result, torch.autograd.grad(result.logits.sum(), weights)))
    (expected, expected_gradients), (actual, gradients) = results
    assert_same(actual, expected, atol=0)
    # CUDA's sparse backward pass sums in any order.
    tolerance = 0 if device == "cpu" else 1e-5
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert (gradient - expected_gradient).norm() <= tolerance * expected_gradient.norm()
        assert expected_gradient.any()


@pytest.mark.parametrize("engine", ENGINES)
def test_torch_compile_runs_a_module_that_contains_a_model(engine):
    model = pinglab.compile(SPEC, engine=engine)

    def compute_loss(x):
        return model(x).logits.square().sum()

    losses = torch.compile(compute_loss, backend="eager")(X), compute_loss(X)
    assert torch.equal(*losses)
    assert torch.equal(*(torch.autograd.grad(loss, model.weights["eye_e"])[0] for loss in losses))
    assert_same(torch.compile(model, backend="eager")(X, RECORD_ALL), model(X, RECORD_ALL), 0)


def test_averaged_weights_load_only_onto_the_same_synapses():
    model = pinglab.compile(SPEC)
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    for _ in range(3):
        average.update_parameters(model)
    mean_of_three = {key: 3 * value / 3 for key, value in model.state_dict().items()}
    for saved in average.module.state_dict(), mean_of_three:
        restored = pinglab.compile(SPEC, seed=1)
        restored.load_state_dict(saved)
        torch.testing.assert_close(restored.weights["e_e"], model.weights["e_e"])
        with pytest.raises(pinglab.InputError, match="other sparse patterns"):
            pinglab.compile(SPEC.replace(structure_seed=4)).load_state_dict(saved)


def test_distributed_data_parallel_averages_gradients(tmp_path):
    torch.multiprocessing.spawn(check_gradient_reduction, (str(tmp_path / "store"),), nprocs=2)


def test_one_thread_affects_only_the_calling_thread():
    entered, released = threading.Event(), threading.Event()

    def run_overlapping_context():
        before = torch.get_num_threads()
        with use_one_thread():
            entered.set()
            assert released.wait(60)
            inside = torch.get_num_threads()
        return before, inside, torch.get_num_threads()

    original = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with ThreadPoolExecutor(1) as pool:
            with use_one_thread(), use_one_thread():
                future = pool.submit(run_overlapping_context)
                assert entered.wait(60)
                assert torch.get_num_threads() == 1
            released.set()
            assert future.result() == (3, 1, 3)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(original)
