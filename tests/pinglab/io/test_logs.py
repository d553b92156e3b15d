import subprocess
import sys

import pytest

CONFIGURE_ROOT = "logging.basicConfig(format='root: %(message)s')"
ADD_HANDLER = "logging.getLogger('pinglab').addHandler(logging.StreamHandler())"
SET_LEVEL = "logging.getLogger('pinglab').setLevel('WARNING')"


@pytest.mark.parametrize("before_import", [True, False])
@pytest.mark.parametrize(
    ("configuration", "expected"),
    [
        ("pass", "progress\nnote\n"),
        (CONFIGURE_ROOT, "root: progress\nroot: note\n"),
        (ADD_HANDLER, "progress\nnote\n"),
        (SET_LEVEL, "note\n"),
    ],
)
def test_each_message_is_printed_once(configuration, expected, before_import):
    statements = [configuration, "import pinglab"][:: 1 if before_import else -1]
    script = f"""import logging; {"; ".join(statements)}
logger = logging.getLogger("pinglab.training")
logger.debug("detail"), logger.info("progress"), logger.warning("note")"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("", expected)
