"""The default destination of pinglab's log messages."""

import logging
import sys


class _FallbackHandler(logging.Handler):
    """Writes plain lines to the current `sys.stderr`, which notebooks and tests replace."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:  # A closed pipe must not abort a training run.
            self.handleError(record)

    def filter(self, record: logging.LogRecord) -> bool:
        """Whether this is the only handler that `record` reaches."""
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger:
            if any(not isinstance(handler, _FallbackHandler) for handler in logger.handlers):
                return False
            logger = logger.parent if logger.propagate else None
        return True


def install_fallback_handler() -> None:
    """Print INFO messages and above to stderr for as long as the user has configured no handler.

    `logging.getLogger("pinglab").setLevel(...)` changes the level, before or after the import.
    """
    logger = logging.getLogger("pinglab")
    logger.setLevel(logger.level or logging.INFO)
    if not logger.handlers:
        logger.addHandler(_FallbackHandler())
