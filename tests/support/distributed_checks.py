"""What each process of a two-process gloo group checks. Spawned processes import it from here."""

import os
from datetime import timedelta

import torch
from general_graph import RECORD_ALL, build_varied_spec, make_input
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import pinglab

SPEC = build_varied_spec(21, 5)


def check_gradient_reduction(rank, store_path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = distributed.FileStore(store_path, 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5)
    )
    inputs = [make_input(SPEC, duration_ms=6, rate_hz=400, seed=seed) for seed in range(2)]
    for engine, options, compute_loss in [
        ("eager", {"static_graph": True}, lambda result: result.logits.sum()),
        ("fused", {"static_graph": True}, lambda result: result.logits.sum()),
        ("fused", {"static_graph": True}, lambda result: result.voltage["e"].sum()),
        ("fused", {"static_graph": True}, lambda result: result.spikes["e"].dense().sum()),
        ("eager", {"find_unused_parameters": True}, lambda result: result.counts["e"].sum()),
        ("eager", {"static_graph": True}, lambda result: result.counts["e"].sum()),
        ("eager", {}, lambda result: result.logits.sum()),
        ("fused", {}, lambda result: result.logits.sum()),
    ]:
        model = pinglab.compile(SPEC, engine=engine, dtype="float64")
        weights = model.weights["eye_e"]
        mean_loss = sum(compute_loss(model(x, RECORD_ALL)) for x in inputs) / 2
        (expected,) = torch.autograd.grad(mean_loss, weights)
        assert expected.any()
        parallel = DistributedDataParallel(model, **options)
        for iteration in range(3):
            parallel.zero_grad()
            compute_loss(parallel(inputs[rank], RECORD_ALL)).backward()
            assert torch.allclose(weights.grad, expected), (engine, options, iteration)
    distributed.destroy_process_group()
