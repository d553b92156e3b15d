"""torchvision's download, from a loopback server that replaces its mirrors."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from idx_files import build_idx_files
from torchvision.datasets import MNIST

from pinglab import PinglabError
from pinglab.data import mnist, mnist_training


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        if self.path.startswith("/stalled/"):
            self.server.stalled_request_count += 1
            self.server.closing.wait()
            return
        content = self.server.files[self.path.lstrip("/")]
        # Only the last file fails, so that there is something to clean up.
        fault = self.server.fault if "t10k-labels" in self.path else None
        if fault == "refused":
            self.send_error(403)
        elif fault == "stalled":
            self.server.closing.wait()
        elif fault != "dropped":
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:-5] if fault == "truncated" else content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.digits = build_idx_files(suffix=".gz")
        server.fault, server.request_count, server.closing = None, 0, threading.Event()
        checksums = [
            (name, hashlib.md5(content).hexdigest()) for name, content in server.files.items()
        ]
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(MNIST, "resources", checksums)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("PINGLAB_CACHE_DIR", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_mnist_is_downloaded_once(mirror, capsys):
    np.testing.assert_array_equal(mnist_training("all").images, mirror.digits.images[:40])
    request_count = mirror.request_count
    assert len(mnist_training("all")) == 40
    assert mirror.request_count == request_count
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("fault", ["refused", "truncated", "dropped", "stalled"])
def test_failed_download_leaves_no_files(mirror, tmp_path, monkeypatch, fault):
    mirror.fault = fault
    with monkeypatch.context() as patch, pytest.raises(PinglabError, match="--data DIR"):
        if fault == "stalled":
            patch.setattr(mnist, "_DOWNLOAD_TIMEOUT_S", 0.5)
        mnist_training("all")
    assert {path.name for path in tmp_path.iterdir()} <= {"mnist.lock"}
    mirror.fault = None
    assert len(mnist_training("all")) == 40


def test_stalled_mirror_times_out_once_and_next_is_used(mirror, monkeypatch):
    mirror.stalled_request_count = 0
    monkeypatch.setattr(MNIST, "mirrors", [MNIST.mirrors[0] + "stalled/", *MNIST.mirrors])
    monkeypatch.setattr(mnist, "_DOWNLOAD_TIMEOUT_S", 1.0)
    np.testing.assert_array_equal(mnist_training("all").images, mirror.digits.images[:40])
    assert mirror.stalled_request_count == 1
