"""The layouts and constants of core/program.h, as Python sees them."""

from __future__ import annotations

from ctypes import Structure, c_char, c_char_p, c_uint32, c_void_p
from enum import IntEnum

import numpy as np

LANES = 32
OPERANDS = 20
SHARED_VARIABLE_SHIFT = 20  # see core/shared_memory.h
SPECIAL_ROWS = (
    "%tid.x",
    "%ntid.x",
    *(f"%ctaid.{axis}" for axis in "xyz"),
    *(f"%nctaid.{axis}" for axis in "xyz"),
    "%warpid",
    "%dynamic_smem_size",
)
TRAFFIC = ("bytes_read", "bytes_written", "sectors_read", "sectors_written", "wavefronts", "bank_conflicts")


class Space(IntEnum):
    GENERIC = 0
    GLOBAL = 1
    SHARED = 2
    LOCAL = 3
    PARAM = 4


class Flow(IntEnum):
    PLAIN = 0
    BRANCH = 1
    EXIT = 2
    MEMBERS = 3
    WHOLE_WARP = 4
    BARRIER = 5
    UNALIGNED_BARRIER = 6


INSTRUCTION = np.dtype(
    [
        ("run", np.uint64),
        ("executed", np.uint64),
        ("flow", np.uint32),
        ("guard", np.uint32),
        ("negate", np.uint32),
        ("operand", np.uint32, OPERANDS),
        ("members", np.uint32),
        ("space", np.uint32),
        ("line", np.uint32),
        ("address", [("row", np.uint32), ("is_wide", np.uint32), ("offset", np.int64)], 2),
        ("traffic", np.uint64, len(TRAFFIC)),
    ],
    align=True,
)


class Launch(Structure):
    _fields_ = (
        ("code", c_void_p),
        ("rows", c_void_p),
        ("parameters", c_char_p),
        ("shared_variables", c_void_p),
        ("row_count", c_uint32),
        ("parameter_bytes", c_uint32),
        ("shared_variable_count", c_uint32),
        ("local_bytes", c_uint32),
        ("grid", c_uint32 * 3),
        ("threads", c_uint32),
        ("reverse", c_uint32),
    )


class LaunchReport(Structure):
    _fields_ = (
        ("block", c_uint32 * 3),
        ("thread", c_uint32),
        ("line", c_uint32),
        ("other_line", c_uint32),
        ("what", c_char * 256),
    )
