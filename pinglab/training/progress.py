"""Progress reports of a training run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import rich.console
import rich.progress

from pinglab.runs.history import GRADIENT_ERROR, Row

_logger = logging.getLogger(__name__)


class Progress:
    """Reports nothing. Pass an instance of a subclass as `pinglab.train(progress=...)`."""

    def note(self, message: str) -> None:
        """Report a stage other than an epoch, such as validating or resuming."""

    def warn(self, message: str) -> None:
        """Report a change to the data or the gradient. By default, call `note`."""
        self.note(message)

    @contextmanager
    def running(self, epochs_done: int, epochs: int) -> Iterator[None]:
        """Enclose the loop over epochs `epochs_done + 1` to `epochs`."""
        yield

    def advance(self, epoch_fraction: float) -> None:
        """Report a completed batch, as a fraction of an epoch."""

    def epoch_done(self, row: Row) -> None:
        """Report a saved epoch, with its row of history.csv."""


class ProgressBar(Progress):
    """Logs one line per epoch, and on a terminal draws a bar with the remaining time."""

    def note(self, message: str) -> None:
        _logger.info(message)

    def warn(self, message: str) -> None:
        _logger.warning(message)

    @contextmanager
    def running(self, epochs_done: int, epochs: int) -> Iterator[None]:
        console = rich.console.Console(stderr=True, soft_wrap=True)
        self._epochs = epochs
        self._bar = rich.progress.Progress(
            *rich.progress.Progress.get_default_columns(),
            "left",
            console=console,
            disable=not (console.is_terminal or console.is_jupyter),
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=600,
            transient=True,
        )
        title = f"Epoch {epochs_done + 1}/{epochs}"
        self._task = self._bar.add_task(title, total=epochs, completed=epochs_done)
        with self._bar:
            yield

    def advance(self, epoch_fraction: float) -> None:
        self._bar.advance(self._task, epoch_fraction)

    def epoch_done(self, row: Row) -> None:
        epoch, epochs = int(row["epoch"]), self._epochs
        fields = [
            f"Epoch {epoch}/{epochs}",
            f"loss {row['train_loss']:.3f}",
            f"validation {row['val_accuracy']:.1f}%",
            *(
                f"{column.removeprefix('rate_').removesuffix('_hz')} {value:.2f} Hz"
                for column, value in row.items()
                if column.startswith("rate_")
            ),
            *([f"rank-one error {row[GRADIENT_ERROR]:.1e}"] if GRADIENT_ERROR in row else []),
            f"{row['seconds']:.1f} s",
        ]
        if epoch < epochs:
            fields.append(f"{timedelta(seconds=round(row['seconds'] * (epochs - epoch)))} left")
            self._bar.update(self._task, description=f"Epoch {epoch + 1}/{epochs}")
        self.note("  ".join(fields))
