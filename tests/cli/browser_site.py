"""Serves the build for browsers, which SKIFF_SITE names."""

import contextlib
import http.server
import os
import threading
from pathlib import Path

import pytest

if not os.environ.get("SKIFF_SITE"):
    pytest.skip("the build for browsers is tested by ./dev test --browser", allow_module_level=True)
SITE = Path(os.environ["SKIFF_SITE"]).resolve()

# With these, a machine without a GPU has WebGPU on SwiftShader.
WEBGPU_FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--disable-gpu-watchdog"]

# Scripts that make Chromium's workers look like another browser's.
NO_WEBGPU = "delete WorkerNavigator.prototype.gpu;"
NO_ADAPTER = "navigator.gpu.requestAdapter = async () => null;"
NO_JSPI = "delete WebAssembly.Suspending; delete WebAssembly.promising;"
REAL_GPU = """Object.defineProperty(GPUAdapter.prototype, 'info', {get: () =>
    ({vendor: 'acme', architecture: 'one', subgroupMinSize: 4, subgroupMaxSize: 4})});"""
# All is the least that WebGPU allows, but for workgroup memory, of which attention needs more than 16 KiB.
PLAIN_WEBGPU = """
    Object.defineProperty(GPUAdapter.prototype, 'features', {get: () => new Set()});
    Object.defineProperty(GPU.prototype, 'wgslLanguageFeatures', {get: () => new Set()});
    Object.defineProperty(GPUAdapter.prototype, 'limits', {get: () => ({
      maxBufferSize: 256 << 20, maxStorageBufferBindingSize: 128 << 20, maxUniformBufferBindingSize: 65536,
      maxStorageBuffersPerShaderStage: 8, maxUniformBuffersPerShaderStage: 12, maxComputeWorkgroupStorageSize: 32768,
      maxComputeInvocationsPerWorkgroup: 256, maxComputeWorkgroupSizeX: 256})});
"""


class Handler(http.server.SimpleHTTPRequestHandler):
    def __init__(self, *arguments):
        super().__init__(*arguments, directory=SITE)

    def do_GET(self):
        own = {
            "/blank.html": "<!doctype html><link rel=icon href=data:,><input type=file>",
            "/prelude.js": self.server.prelude,
            "/worker.js": "import './prelude.js';" + (SITE / "worker.js").read_text(),
        }
        if self.path not in own:
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Type", self.guess_type(self.path))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        return self.wfile.write(own[self.path].encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_site():
    """Gives a server with a `url`. Its `prelude` is a script that each new worker runs first."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.prelude = f"http://127.0.0.1:{server.server_port}", ""
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
