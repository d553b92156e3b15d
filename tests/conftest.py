import logging
import os

import pytest
import torch
from hypothesis import settings

import pinglab

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=25)
# Manually, with --hypothesis-profile=deep: many more examples, and new ones at each run.
settings.register_profile(
    "deep", derandomize=False, deadline=None, database=None, max_examples=800, print_blob=True
)
settings.load_profile("quick")

# Test processes already fill the cores, and torch's idle threads would spin against them.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# pytest installs log handlers. Messages must still reach stderr, as they do for users.
logging.getLogger(pinglab.__name__).handlers[0].filter = lambda record: True


@pytest.fixture(scope="session", autouse=True)
def _use_private_cache(tmp_path_factory):
    """Keep the user's cached passes and downloads out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PINGLAB_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
