import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from support.onnx_text import convnet, normal, parsed

import nbconvert_kit as nk
from nbconvert_kit.core import progress
from nbconvert_kit.core.errors import CancelledError
from nbconvert_kit.hub.workers import WORKER

ENDLESS = """g (float x, bool go) => (float y) {
    y = Loop (, go, x) <body = b (int64 i, bool c, float v) => (bool more, float w) {
        more = Identity (c)
        w = Sin (v)
    }>
}"""


def run_forever():
    nk.load(parsed(ENDLESS)).run({"x": 1.0, "go": True})


def the_next_call_works():
    return nk.load(convnet()).run(normal(3, 8, 8))["scores"].shape == (1, 10)


@pytest.mark.parametrize(("how", "words"), [(signal.SIGSEGV, "crashed"), (signal.SIGKILL, "lack of memory")])
def test_a_dying_runtime_costs_a_message(how, words):
    has_failed = threading.Event()

    def kill():
        while not has_failed.wait(0.5):  # a worker that dies before the call is just replaced
            WORKER.start().send_signal(how)

    killer = threading.Thread(target=kill)
    killer.start()
    try:
        with pytest.raises(nk.ModelError, match=words):
            run_forever()
    finally:
        has_failed.set()
        killer.join()
    assert the_next_call_works()


def test_a_hang_costs_a_message(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(nk.ModelError, match="no answer in"):
        patch.setenv("NBCONVERT_KIT_TIMEOUT", "0.3")
        run_forever()
    assert the_next_call_works()


def test_an_impossible_allocation_costs_a_message():
    model = nk.load(parsed("g (int64[2] shape) => (float[?, ?] y) { y = ConstantOfShape (shape) }"))
    with pytest.raises(nk.ModelError, match="ConstantOfShape"):
        model.run(np.array([2**28, 2**28]))
    assert the_next_call_works()


def test_an_interrupt_and_a_cancellation_stop_the_runtime():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    process = WORKER.start()
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run_forever()
    assert process.poll() is not None
    listener = progress.Listener(lambda *stage: None)
    threading.Timer(0.3, listener.cancelled.set).start()
    with progress.listening(listener), pytest.raises(CancelledError):
        run_forever()
    assert the_next_call_works()


@pytest.mark.parametrize(("work", "killed"), [("run(1.0)", False), ("inputs", True), ("run(1.0)", True)])
def test_nothing_outlives_the_kernel(tmp_path, work, killed):
    content = parsed("g (float x) => (float y) { y = Neg (x) }").SerializeToString()
    program = f"import sys, nbconvert_kit as nk; model = nk.load({content!r}); model.{work}; print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-u", "-c", program], env=environment, **pipes) as kernel:
        kernel.stdout.readline()
        children = psutil.Process(kernel.pid).children()
        assert children and any(tmp_path.iterdir())
        kernel.kill() if killed else kernel.communicate(b"\n")
    deadline = time.monotonic() + 20
    while any(tmp_path.iterdir()) or any(map(is_alive, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Call:
    def __init__(self, function, *args):
        self.function, self.args = function, args

    def __reduce__(self):
        return self.function, self.args


def test_the_time_limit_is_for_a_step_and_not_for_all_of_them(monkeypatch):
    assert the_next_call_works()
    monkeypatch.setenv("NBCONVERT_KIT_TIMEOUT", "1")
    steps = Call(map, time.sleep, Call(progress.each, [0.3] * 5))  # made as the worker unpickles them
    assert WORKER.call("core.text:listed", steps) == "None, None, None, None, None"


def test_a_time_limit_that_is_no_number_says_so(monkeypatch):
    monkeypatch.setenv("NBCONVERT_KIT_TIMEOUT", "long")
    with pytest.raises(nk.ModelError, match="number of seconds"):
        the_next_call_works()
