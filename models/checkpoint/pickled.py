"""The pickle inside a PyTorch file, read as data.

Python's unpickler is not used. This one knows the instructions that `torch.save` needs for a dictionary of
tensors. It imports nothing and calls nothing, and it refuses a pickle that names anything else.
"""

from __future__ import annotations

import io
import mmap
import pickletools
from dataclasses import dataclass
from typing import Any

MAX_BYTES, MAX_INSTRUCTIONS = 20_000_000, 2_000_000  # a tensor takes about 150 and 30
STORAGES = {  # each one's type as safetensors spells it, and the bytes of an element
    "torch HalfStorage": ("F16", 2),
    "torch BFloat16Storage": ("BF16", 2),
    "torch FloatStorage": ("F32", 4),
    "torch DoubleStorage": ("F64", 8),
    "torch CharStorage": ("I8", 1),
    "torch ByteStorage": ("U8", 1),
    "torch BoolStorage": ("BOOL", 1),
    "torch ShortStorage": ("I16", 2),
    "torch IntStorage": ("I32", 4),
    "torch LongStorage": ("I64", 8),
}
DICTIONARY, PARAMETER = "collections OrderedDict", "torch._utils _rebuild_parameter"
TENSORS = ("torch._utils _rebuild_tensor_v2", "torch._utils _rebuild_tensor")
LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "NONE")


@dataclass(frozen=True, slots=True)
class Storage:
    key: str
    dtype: str
    itemsize: int


@dataclass(frozen=True, slots=True)
class PickledTensor:
    """Its numbers count elements of the storage."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class _Name:
    text: str


class PickleRefused(ValueError):
    """The pickle asks for something that is not a tensor."""


def read_pickle(file: mmap.mmap, start: int) -> Any:
    """Leaves the file at the pickle's end. Raises ValueError if it is damaged."""
    stream = io.BytesIO(file[start : start + MAX_BYTES])  # or a damaged length would copy the weights
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > MAX_INSTRUCTIONS:
                raise PickleRefused(f"over {MAX_INSTRUCTIONS} instructions")
            machine.run(opcode.name, argument)
        file.seek(start + stream.tell())
        return machine.stack.pop()
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"its pickle is damaged: {type(error).__name__}") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self, name: str, argument: Any) -> None:
        if name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
        elif name == "MARK":
            self._marks.append(len(self.stack))
        elif name in ("SETITEM", "SETITEMS"):
            items = self._pop(2 if name == "SETITEM" else None)
            if not all(isinstance(key, str) for key in items[::2]):
                raise PickleRefused("a key that is not a name")
            self.stack[-1].update(zip(items[::2], items[1::2], strict=True))
        elif name in ("APPEND", "APPENDS"):
            items = self._pop(1 if name == "APPEND" else None)
            self.stack[-1].extend(items)
        elif name == "BUILD":  # a state dictionary's `_metadata`, which holds version numbers
            self.stack.pop()
        elif name not in ("PROTO", "FRAME", "STOP"):
            self.stack.append(self._value(name, argument))

    def _value(self, name: str, argument: Any) -> Any:
        match name:
            case _ if name in LITERALS:
                return argument
            case "NEWTRUE" | "NEWFALSE":
                return name == "NEWTRUE"
            case "EMPTY_DICT" | "EMPTY_LIST":
                return {} if name == "EMPTY_DICT" else []
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE":
                return self._pop({"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}.get(name))
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "GLOBAL" | "STACK_GLOBAL":
                text = argument or " ".join(part[:100] for part in self._pop(2))
                if text not in (*STORAGES, *TENSORS, DICTIONARY, PARAMETER):
                    raise PickleRefused(repr(text.replace(" ", ".")[:100]))
                return _Name(text)
            case "BINPERSID":
                return _storage(self.stack.pop())
            case "REDUCE":
                return _made(*self._pop(2))
        raise PickleRefused(f"the instruction {name}")

    def _pop(self, count: int | None) -> tuple[Any, ...]:
        """With no count, everything since the last mark."""
        first = self._marks.pop() if count is None else len(self.stack) - count
        if first < 0:
            raise IndexError
        items, self.stack[first:] = tuple(self.stack[first:]), []
        return items


def _storage(reference: Any) -> Storage:
    match reference:
        case ("storage", _Name(kind), str(key), _, _) | ("storage", _Name(kind), str(key), _, _, None):
            return Storage(key, *STORAGES[kind])
    raise PickleRefused("a reference to something other than a storage")


def _made(function: Any, arguments: Any) -> Any:
    match function.text, arguments:
        case name, () if name == DICTIONARY:
            return {}
        case name, (PickledTensor() as tensor, *_) if name == PARAMETER:
            return tensor
        case name, (Storage() as storage, offset, tuple(shape), tuple(strides), *_) if name in TENSORS:
            numbers = (offset, *shape, *strides) if len(shape) == len(strides) <= 8 else (-1,)
            if all(type(number) is int and number >= 0 for number in numbers):
                return PickledTensor(storage, offset, shape, strides)
    raise TypeError
