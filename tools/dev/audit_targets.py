"""A row of `nybble bench audit`, and the targets that it is held to."""

from __future__ import annotations

import msgspec

from ...gpu.cuda import tiling
from .audit_busy import MIN_BUSY
from .disassembly import Instruction

# At 3.0 TB/s and 1.75 GHz, an SM can issue 41 instructions while its share of memory delivers 16 x 16 4-bit
# weights. At 75% of their peak, the most that mma.sync reaches, tensor cores take 5.3 slots for an mma.
SLOTS_PER_BYTE, SLOTS_PER_MMA = 41 / 134, 4 / 0.75
MIN_IN_FLIGHT = 32 << 10


class AuditRow(msgspec.Struct):
    """None marks what does not apply."""

    name: str
    tokens: int
    plan: str
    width: int
    conflicts: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    reads: float | None = None
    in_flight: int | None = None
    with_inputs: int | None = None
    busy: float | None = None
    slots: float | None = None
    budget: float | None = None
    writes: float | None = None  # of a state
    indivisible: bool = False  # its blocks are equal and cannot be cut, so no plan could keep more SMs busy

    @property
    def label(self) -> str:
        return f"{self.name} at {self.tokens}"

    @property
    def _leaves_sms_idle(self) -> bool:
        return self.busy is not None and self.busy < MIN_BUSY

    def misses(self) -> list[str]:
        is_decode = self.tokens <= tiling.DECODE_TOKENS
        in_flight = self.in_flight if self.tokens <= 32 else self.with_inputs
        failed = {
            "reading once": is_decode and self.reads is not None and self.reads != 1,
            "writing once": self.writes not in (None, 1),
            "16-byte accesses": self.width < 16,
            "no bank conflicts": self.conflicts > 0,
            "no spills": self.spill_bytes > 0,
            "32 KB in flight": in_flight is not None and in_flight < MIN_IN_FLIGHT,
            "90% of the SMs busy": self._leaves_sms_idle and not self.indivisible,
            "the budget of issue slots": (self.slots or 0) > (self.budget or 0),
        }
        return [target for target, missed in failed.items() if missed]

    def cells(self) -> dict[str, str]:
        cells = {"kernel": self.name, "plan": self.plan, "tokens": str(self.tokens)}
        cells |= {"width": str(self.width), "conflicts": str(self.conflicts), "spills": str(self.spill_bytes)}
        cells |= {"registers": str(self.registers), "shared KB": f"{self.shared_bytes / 1024:.0f}"}
        if self.in_flight and self.with_inputs:
            cells |= {
                "reads": f"{self.reads:.3f}",
                "KB in flight": f"{self.in_flight / 1024:.0f}, {self.with_inputs / 1024:.0f}",
                "busy": f"{self.busy:.0%}",
                "slots": f"{self.slots:.0f} / {self.budget:.0f}",
            }
        unmended = "MISSED: too few heads" if self._leaves_sms_idle else "met"
        return cells | {"targets": "MISSED" if self.misses() else unmended}


def access_width(load: Instruction) -> int:
    return 16 if ".128" in load.opcode else 8 if ".64" in load.opcode else 4
