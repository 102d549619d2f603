"""Whether this machine has an NVIDIA card, found without any of the CUDA packages."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from pathlib import Path

NVIDIA = "0x10de"  # PCI vendor
DISPLAY = "0x03"  # PCI class, which includes cards with no display


def why_no_gpu(root: Path = Path("/")) -> str | None:
    """Why there is no card to use, or None if there is one.

    A card with no working driver counts as one: its owner wants to know what to fix, not a slow server.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and (not visible.strip() or visible.startswith("-")):
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU"
    if any((root / "dev").glob("nvidia[0-9]*")) or _driver_starts():
        return None
    owners = [(card / "driver").resolve().name for card in _pci_cards(root)]
    if not owners:
        return "this machine has no NVIDIA GPU"
    if set(owners) <= {"nvidia", "vfio-pci"}:  # a container sees the bus of its host
        return "this machine's NVIDIA GPU is not shared with this process (a container needs --gpus all)"
    return None


def count_gpus() -> int | None:
    """None if there is no driver to say."""
    count = ctypes.c_int()
    if _driver_starts() and ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)) == 0:
        return count.value
    return None


def driver_release() -> str:
    """Such as 580.65.06. The driver's own API gives only the version of CUDA."""
    try:
        return Path("/sys/module/nvidia/version").read_text().strip()
    except OSError:
        return "unknown"


def has_display(bus_id: str, root: Path = Path("/")) -> bool:
    """Whether the kernel has lit a screen from the card at this PCI address. Under WSL, Windows may have."""
    outputs = (root / "sys/bus/pci/devices" / bus_id.lower()).glob("drm/card*/card*/enabled")
    with suppress(OSError):
        return (root / "dev/dxg").exists() or any(file.read_text().strip() == "enabled" for file in outputs)
    return False


def _driver_starts() -> bool:
    """WSL and Jetson have other device files, and a server may have none until the driver's first use."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


def _pci_cards(root: Path) -> list[Path]:
    cards = []
    for device in (root / "sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == NVIDIA and kind.startswith(DISPLAY):
                cards.append(device)
    return cards
