"""The Python package gives up the GIL, and yields to Ctrl-C."""

import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from subprocess import PIPE, Popen

from built_library import LIBRARY, WITH_PACKAGE, needs_plain_build, run
from harness import TIMEOUT

pytestmark = needs_plain_build

# With this interval Python never takes the GIL from a thread. So the helper runs only if a call gives it up, and the
# signal comes while that call is under way.
INTERRUPTED = """
import os, signal, sys, threading, skiff
signal.signal(signal.SIGINT, signal.default_int_handler)
options = dict(device="cpu", threads=1, sequences=1)
{setup}
sys.setswitchinterval(1e6)
started = threading.Event()
threading.Thread(target=lambda: (started.wait(), os.kill(os.getpid(), signal.SIGINT))).start()
try:
    started.set()
    {call}
except KeyboardInterrupt:
    print("interrupted")
{afterwards}
"""


def interrupt(source, setup="", call="", afterwards=""):
    script = INTERRUPTED.format(setup=setup, call=call, afterwards=afterwards)
    return run(sys.executable, "-c", script, source, env=WITH_PACKAGE)


def test_ctrl_c_in_a_long_prompt(agent_model):
    output = interrupt(
        agent_model,
        setup="model = skiff.load(sys.argv[1], **options); stream = model.stream([122] * 1000000)",
        call="stream.finish()",
        afterwards="print(model.generate('z', max_tokens=2, temperature=0).content)",
    )
    assert output == "interrupted\nzz\n"


def test_ctrl_c_while_embedding(agent_model):
    output = interrupt(
        agent_model,
        setup="model = skiff.load(sys.argv[1], pooling='last', **options)",
        call="model.embed(['z' * 8000] * 200)",
        afterwards="print(model.embed(['a']).shape)",
    )
    assert output == "interrupted\n(1, 288)\n"


def test_ctrl_c_ends_a_download(tmp_path):
    asked, hung_up = threading.Event(), threading.Event()

    class SilentHub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.set()
            self.rfile.read()
            hung_up.set()

    script = "import signal, skiff; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    script += "try: skiff.load('owner/model')\nexcept KeyboardInterrupt: input('interrupted')"
    with ThreadingHTTPServer(("127.0.0.1", 0), SilentHub) as hub:
        threading.Thread(target=hub.handle_request, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        env |= WITH_PACKAGE | {"SKIFF_LIBRARY": str(LIBRARY)}
        with Popen([sys.executable, "-c", script], stdin=PIPE, stdout=PIPE, text=True, env=env) as python:
            assert asked.wait(TIMEOUT)
            python.send_signal(signal.SIGINT)
            assert hung_up.wait(TIMEOUT)
            assert python.communicate("\n", timeout=TIMEOUT)[0] == "interrupted"
        assert python.returncode == 0


def test_python_may_end_during_an_answer(agent_model):
    script = (
        "import sys, skiff; stream = skiff.load(sys.argv[1], device='cpu').stream('z'); print(next(stream).content)"
    )
    assert run(sys.executable, "-c", script, agent_model, env=WITH_PACKAGE) == "z\n"
