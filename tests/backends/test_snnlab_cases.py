import numpy as np
import pytest
import torch
from snnlab_cases import CASES, load_case

import pinglab


@pytest.mark.parametrize("engine", ["eager", "fused"])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_engine_matches_snnlab(path, engine):
    spec, weights, case = load_case(path)
    model = pinglab.compile(spec, engine=engine, weights=weights, dtype=torch.float64)
    tensors = model(case["input_spikes"], record=("spikes", "voltage"))
    loss = torch.nn.functional.cross_entropy(tensors.logits, torch.from_numpy(case["labels"]))
    loss.backward()

    assert tensors.engine == engine
    result = tensors.numpy()
    for name, key in {"e": "v_e", "i": "v_i", "out": "u_out_pre_reset"}.items():
        np.testing.assert_array_equal(result.spikes[name].dense(), case[f"spikes_{name}"])
        np.testing.assert_allclose(
            result.voltage[name][:, 0], case[f"{key}_sample0"], rtol=0, atol=1e-9
        )
    np.testing.assert_allclose(result.logits, case["logits"], rtol=1e-12)
    assert loss.item() == pytest.approx(case["loss"], rel=1e-12)
    for name in weights:
        expected = case[f"grad_{name}"]
        error = np.linalg.norm(model.weights[name].grad.numpy() - expected)
        assert error <= 1e-9 * np.linalg.norm(expected), name
