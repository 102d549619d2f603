"""What a soak found."""

from __future__ import annotations

import msgspec

from ...bench.tables import columns
from .neighbours import Interference
from .vitals import Vitals

SHOWN_FAULTS = 20


class Round(msgspec.Struct):
    requests: int  # so far
    seconds: float
    idle: Vitals


class SoakReport(msgspec.Struct, kw_only=True):
    server: str  # its own start-up line
    seed: int
    clients: int
    scenarios: dict[str, dict[str, int]]  # requests, by scenario and then by transport
    apis: dict[str, int]  # replies that were read to their end
    refusals: int  # with 429; each was tried again
    longest_wait_seconds: float
    same_answers: int  # choices, whole or as far as they were read
    near_ties: int
    tolerance: float
    largest_logprob_difference: float
    rounds: list[Round]  # the first is the solo runs, and the second the warm-up
    memory_growth: dict[str, float]
    faults: dict[str, int]
    largest: list[Interference] = []

    def table(self) -> str:
        scenarios = [
            {"requests": scenario} | {transport: f"{count:,}" for transport, count in counts.items()}
            for scenario, counts in self.scenarios.items()
        ]
        rounds = [
            {"idle after": f"{each.requests:,}", "seconds": f"{each.seconds:.0f}"}
            | {name: str(count) for name, count in each.idle.held.items()}
            | {f"{role} MiB": f"{size / 2**20:.1f}" for role, size in each.idle.memory.items()}
            for each in self.rounds
        ]
        last = self.rounds[-1].idle
        totals = last.totals | {"refusals with 429": self.refusals}
        lines = [
            f"Seed {self.seed}, up to {self.clients:,} clients",
            "Whole replies: " + ", ".join(f"{count:,} by {api}" for api, count in self.apis.items()),
            f"The longest wait was {self.longest_wait_seconds:.1f} s",
            *(f"{count:,} {name}" for name, count in totals.items()),
            f"{self.same_answers:,} answers equal to their solo run, and {self.near_ties:,} "
            f"that diverge from it at a near-tie (within {self.tolerance:g})",
            f"Log-probabilities differ by at most {self.largest_logprob_difference:.2g}",
            *(
                f"Memory of the idle {role}, since the warm-up: {share:+.1%}; "
                f"its peak, with mapped files, was {last.peak.get(role, 0) / 2**20:.0f} MiB"
                for role, share in self.memory_growth.items()
            ),
        ]
        faults = [f"FAULT, {count} x: {fault}" for fault, count in self.faults.items()]
        if len(faults) > SHOWN_FAULTS:
            faults[SHOWN_FAULTS:] = [f"and {len(faults) - SHOWN_FAULTS} more"]
        parts = [self.server, columns(scenarios), columns(rounds), "\n".join(lines)]
        if self.largest:
            parts.append(columns([row.cells() for row in self.largest]))
        return "\n\n".join([*parts, "\n".join(faults) or "No faults."])
