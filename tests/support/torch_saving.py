"""Files as `torch.save` writes them, made with Python's own pickler and stand-ins for torch's names."""

import io
import pickle
import sys
import types
import zipfile
from collections import OrderedDict
from contextlib import contextmanager

import numpy as np
import pytest

STORAGES = {"float16": "HalfStorage", "float32": "FloatStorage", "int32": "IntStorage"}


@contextmanager
def torch_names():
    """`tensor` and `saved` need this around them."""
    modules = {}
    for module, names in {"torch": STORAGES.values(), "torch._utils": ["_rebuild_tensor_v2"]}.items():
        modules[module] = types.ModuleType(module)
        for name in names:
            setattr(modules[module], name, type(name, (), {"__module__": module}))
    with pytest.MonkeyPatch.context() as patch:
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
        yield


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def tensor(storage, shape=None, strides=None, offset=0):
    strides = strides or tuple(step // storage.itemsize for step in storage.strides)
    rebuild = sys.modules["torch._utils"]._rebuild_tensor_v2
    return Call(rebuild, storage, offset, shape or storage.shape, strides, False, OrderedDict())


def saved(value, legacy=False, protocol=2, compression=zipfile.ZIP_STORED):
    storages, pickled, out = {}, io.BytesIO(), io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, array):
            if not isinstance(array, np.ndarray):
                return None
            key = next((key for key, known in storages.items() if known is array), str(len(storages)))
            storages[key], kind = array, getattr(sys.modules["torch"], STORAGES[array.dtype.name])
            return "storage", kind, key, "cpu", array.size, *[None] * legacy

    Pickler(pickled, protocol).dump(value)
    if legacy:
        opening = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {"little": True}))
        data = b"".join(array.size.to_bytes(8, "little") + array.tobytes() for array in storages.values())
        return opening + pickled.getvalue() + pickle.dumps(list(storages), 2) + data
    with zipfile.ZipFile(out, "w", compression) as archive:
        archive.writestr("model/data.pkl", pickled.getvalue())
        for key, array in storages.items():
            archive.writestr(f"model/data/{key}", array.tobytes())
    return out.getvalue()
