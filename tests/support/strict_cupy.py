"""A stand-in for CuPy on an emulated card, which allows only what needs no CUDA library but cuBLAS.

Each name here exists in CuPy. As there, an array never turns into NumPy's or mixes with one.
"""

import operator
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from nybble.gpu.cuda.array import DeviceArray

FUNCTIONS = ("abs", "arange", "ascontiguousarray", "exp", "maximum", "minimum", "rint")
METHODS = ("argmin", "astype", "clip", "diagonal", "max", "mean", "min", "reshape", "sum", "take", "view")
OPERATORS = ("add", "sub", "mul", "truediv", "pow", "lshift")
DTYPES = {
    np.dtype(name) for name in ("bool", "int8", "uint8", "uint16", "int32", "uint32", "int64", "f2", "f4")
}


class StrictCupy:
    def __init__(self, device):
        self.device, self.calls, self.stream, self.accelerated = device, 0, None, {"routine", "reduction"}
        self._core = SimpleNamespace(
            set_routine_accelerators=lambda names: names or self.accelerated.remove("routine"),
            set_reduction_accelerators=lambda names: names or self.accelerated.remove("reduction"),
        )
        self.cuda = SimpleNamespace(
            Stream=SimpleNamespace(from_external=self._on_stream),
            UnownedMemory=lambda ptr, size, owner: (ptr, size),
            MemoryPointer=lambda memory, offset: (memory[0] + offset, memory[1]),
        )

    def __getattr__(self, name):
        if name not in FUNCTIONS:
            raise AttributeError(f"cupy.{name} is not allowed")
        return lambda *arguments, **named: self.call(getattr(np, name), *arguments, **named)

    def call(self, function, *arguments, **named):
        assert self.stream is not None and not self.accelerated
        self.calls += 1
        result = function(*map(_inside, arguments), **{key: _inside(value) for key, value in named.items()})
        return None if result is None else _Array(self, np.asarray(result))

    def asarray(self, values):
        assert isinstance(values, np.ndarray)
        return self.call(lambda: values.copy("K"))

    def zeros(self, shape, dtype):
        return self.call(lambda: np.zeros(shape, dtype))

    def empty(self, shape, dtype):
        return self.call(lambda: np.full(shape, np.nan if dtype == np.float32 else 99, dtype))

    def ndarray(self, shape, dtype, memptr):
        array = DeviceArray(memptr[0], shape, np.dtype(dtype))
        assert array.nbytes == memptr[1]
        return self.call(lambda: self.device.read(array))

    def get_default_memory_pool(self):
        return SimpleNamespace(free_all_blocks=lambda: None)

    @contextmanager
    def _on_stream(self, stream):
        _version, self.stream = stream.__cuda_stream__()
        yield
        self.stream = None


class _Array:
    __array_ufunc__ = None

    def __init__(self, cupy, values):
        assert values.dtype in DTYPES, f"{values.dtype} is slow or missing on a GPU"
        self.cupy, self.values = cupy, values
        self.shape, self.dtype, self.flags = values.shape, values.dtype, values.flags

    def __array__(self, *arguments, **named):
        raise TypeError("implicit conversion to a NumPy array")

    def __getattr__(self, name):
        if name not in METHODS:
            raise AttributeError(f"ndarray.{name} is not allowed")
        return lambda *arguments, **named: self.cupy.call(
            getattr(np.ndarray, name), self, *arguments, **named
        )

    @property
    def T(self):
        return _Array(self.cupy, self.values.T)

    @property
    def data(self):
        """For a kernel: the values move to the card, and come back when any array is next used."""
        device = self.cupy.device
        array = device.empty(self.shape, self.dtype)
        device.write(array, self.values)
        self.cupy.__dict__.setdefault("lent", []).append((array, self.values))
        return SimpleNamespace(ptr=array.address)

    def get(self):
        return np.array(_inside(self), order="C")

    def __len__(self):
        return len(self.values)

    def __float__(self):
        return float(_inside(self))

    def __getitem__(self, index):
        return _Array(self.cupy, _inside(self)[_basic(index)])

    def __setitem__(self, index, value):
        self.cupy.call(operator.setitem, self, _basic(index), value)

    def __matmul__(self, other):
        assert self.dtype == other.dtype == np.float32
        return self.cupy.call(operator.matmul, self, other)

    def __neg__(self):
        return self.cupy.call(operator.neg, self)


def _operators(name):
    plain, in_place = getattr(operator, name), getattr(operator, f"i{name}")
    setattr(_Array, f"__{name}__", lambda self, other: self.cupy.call(plain, self, other))
    setattr(_Array, f"__r{name}__", lambda self, other: self.cupy.call(plain, other, self))
    setattr(_Array, f"__i{name}__", lambda self, other: self.cupy.call(in_place, self, other))


for _name in OPERATORS:
    _operators(_name)


def _basic(index):
    parts = index if isinstance(index, tuple) else (index,)
    assert all(part is None or isinstance(part, int | slice) for part in parts), "use take"
    return index


def _inside(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array among CuPy's")
    if not isinstance(value, _Array):
        return value
    for array, values in value.cupy.__dict__.pop("lent", []):
        values[...] = value.cupy.device.read(array)
    return value.values
