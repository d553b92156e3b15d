"""A custom training loop: classify digits, with every E cell near a target firing rate.

    python examples/custom_loss.py

The model is an ordinary `nn.Module`, so the loader, optimiser and loss are torch's.
"""

import torch
import typer
from torch.utils.data import DataLoader

import pinglab
from pinglab.data import Encoded, collate, mnist_splits


def main(
    epochs: int = 3,
    images: int = 1024,
    e_cells: int = 256,
    target_hz: float = 10.0,
    rate_weight: float = 0.01,
    workers: int = 2,
) -> None:
    spec = pinglab.ping_classifier(n_e=e_cells, n_i=e_cells // 4, dt_ms=0.2)
    data = mnist_splits().limited(images, min(images, 700))
    model = pinglab.compile(spec, seed=0)
    optimiser = torch.optim.RMSprop([w for w in model.parameters() if w.requires_grad], lr=3e-4)
    generator = torch.Generator().manual_seed(0)

    for epoch in range(1, epochs + 1):
        # A new purpose gives each epoch new input spikes.
        spikes = Encoded(data.training, spec.dt_ms, purpose=f"training/{epoch}")
        loader = DataLoader(
            spikes, 32, shuffle=True, generator=generator, num_workers=workers, collate_fn=collate
        )
        for x, labels in loader:
            result = model(x)
            cell_rates_hz = result.counts["e"].mean(0) * 1000 / result.duration_ms
            loss = torch.nn.functional.multi_margin_loss(result.logits, torch.as_tensor(labels))
            loss = loss + rate_weight * (cell_rates_hz - target_hz).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            model.clamp_weights()  # Conductances cannot be negative.

        scores = pinglab.evaluate(model, data.validation)
        print(f"Epoch {epoch}: {scores.accuracy:.1f}%, E at {scores.rates_hz['e']:.1f} Hz")


if __name__ == "__main__":
    typer.run(main)
