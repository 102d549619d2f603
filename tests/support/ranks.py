"""Starts a model on a back end, in one rank or in several processes."""

from contextlib import contextmanager
from pathlib import Path

from nybble.server.engine.executor import start_model
from nybble.server.engine.ipc.messages import EngineOptions

# As fields of `EngineOptions`. NumPy computes in float32 throughout, and has the tightest bounds. The CPU's
# vector kernels keep the KV cache in float16, and quantize the inputs of 4-bit weights to 8 bits.
BACKENDS = {
    "numpy": {"device": "cpu", "dtype": "float32"},
    "cpu": {"device": "cpu"},
    "emulator": {"device": "emulator"},
}
NUMPY = BACKENDS["numpy"]


@contextmanager
def on_ranks(folder, tp, **options):
    """The runner, and its `Ready`."""
    options = {"device": "cpu", "max_batch_size": 4, **options}
    runner, ready = start_model(EngineOptions(folder=str(folder), tp=tp, **options))
    try:
        yield runner, ready
    finally:
        if tp > 1:
            runner.supervisor.end()


def is_alive(pid):
    """A process that has ended but has not been waited for counts as gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
