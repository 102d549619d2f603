"""NVIDIA's run-time compiler, as plain functions that raise. It is optional, so imported on use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..driver import DeviceError

OLDEST = (12, 9)  # the first with --no-cache
INSTALL = "in nybble's checkout, run pip install '.[cuda12]', or '.[cuda13]' with driver 580 or newer"


class NvrtcError(DeviceError):
    """A source does not build. The message holds the compiler's log."""


def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    if (major, minor) < OLDEST:
        raise DeviceError(
            f"NVRTC is {major}.{minor}, and the kernels need {OLDEST[0]}.{OLDEST[1]}: {INSTALL}"
        )
    return major, minor


def architectures() -> list[int]:
    return list(_call("nvrtcGetSupportedArchs")[0])


def check_driver(cuda_major: int) -> None:
    """Refuse a driver that cannot load this NVRTC's cubins.

    Where the wheels of both CUDA 12 and CUDA 13 are installed, as they are beside a recent torch, the newer
    NVRTC may be the one that loads, whichever extra was asked for.
    """
    major, minor = version()
    if major > cuda_major:
        raise DeviceError(
            f"NVRTC {major}.{minor} is loaded, but the NVIDIA driver runs only CUDA {cuda_major} code: "
            f"update the driver, or install nybble's cuda{cuda_major} extra in an environment without "
            f"nvidia-cuda-nvrtc {major} (torch may have brought it)"
        )


def build(name: str, text: str, headers: Mapping[str, str], options: Sequence[str]) -> tuple[bytes, str, str]:
    """The cubin, the PTX that it was assembled from, and the log."""
    bodies, names = [body.encode() for body in headers.values()], [header.encode() for header in headers]
    (program,) = _call("nvrtcCreateProgram", text.encode(), name.encode(), len(headers), bodies, names)
    try:
        try:
            _call("nvrtcCompileProgram", program, len(options), [option.encode() for option in options])
        except DeviceError as error:
            log = _text(program, "ProgramLog") or error
            raise NvrtcError(f"{name} does not compile with {' '.join(options)}:\n{log}") from None
        return _output(program, "CUBIN"), _text(program, "PTX"), _text(program, "ProgramLog")
    finally:
        _call("nvrtcDestroyProgram", program)


def _output(program: object, kind: str) -> bytes:
    (size,) = _call(f"nvrtcGet{kind}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{kind}", program, buffer)
    return bytes(buffer)


def _text(program: object, kind: str) -> str:
    return _output(program, kind).rstrip(b"\0").decode(errors="replace")


def _call(function: str, *arguments: object) -> list[Any]:
    """The bindings return a status, then the results."""
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, function)(*arguments)
    except (ImportError, RuntimeError) as error:  # no bindings, or no library for them to load
        raise DeviceError(f"NVRTC, which compiles the kernels, is missing: {INSTALL}") from error
    if status:
        raise DeviceError(f"{function} failed with {status.name}")
    return list(results)
