"""A soak: each case alone, then rounds of traffic. After each round the idle server is measured."""

from __future__ import annotations

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import aiohttp
import msgspec
from tqdm import tqdm

from .... import NybbleError
from ....server.http.garbage_collection import IDLE_SECONDS
from ...bench.load_traffic import WORDS, Json
from ...bench.server_process import Server
from .answers import Fault, SoakReply
from .clients import Busy, Clients, expect, new_session
from .dialects import APIS
from .judge import Judge
from .report import Round, SoakReport
from .traffic import MIN_SESSION, SCENARIOS, TRANSPORTS, ClientAction, SoakCase, SoakTraffic
from .vitals import MAX_GROWTH, Vitals, growth, leaks, read_vitals

ROUNDS = 5
FEW_CLIENTS = 8  # send the last fifth of each round, since small steps take other paths
MAX_BACKOFF = 8  # times the Retry-After
MAX_FAULTS = 1000  # end the run
SETTLE_SECONDS = 10.0  # for the server to release clients that have left
_FAILURES = (Fault, aiohttp.ClientError, OSError, msgspec.DecodeError, LookupError, TypeError)


@dataclass(frozen=True)
class SoakSettings:
    requests: int
    clients: int
    cases: int
    seconds: float
    timeout: float
    tolerance: float
    seed: int


class Soak:
    def __init__(self, server: Server, settings: SoakSettings) -> None:
        self._server, self._settings = server, settings
        self._judge = Judge(settings.tolerance)
        self._began = self._last_served = time.monotonic()
        self._faults = Counter[str]()
        self._sent = Counter[tuple[str, str]]()
        self._read_whole = Counter[str]()  # by API
        self._rounds: list[Round] = []
        self._refusals = 0
        self._usual_wait = self._longest_wait = 0.0
        self._stuck = False
        self._progress = tqdm(total=settings.requests, unit=" requests", leave=False, disable=None)

    async def run(self) -> None:
        try:
            traffic = await self._run_alone()
            await self._measure_idle()
        except _FAILURES as fault:
            raise NybbleError(f"the server failed before any load: {fault}") from None
        actions, count = traffic.actions(), self._settings.requests
        try:
            for number in range(ROUNDS):
                await self._round(actions, count * (number + 1) // ROUNDS - count * number // ROUNDS)
                await self._recheck_mismatches()
                await self._measure_idle()
                if self._over:
                    break
        except _FAILURES as fault:
            self._faults[f"the server no longer answers: {fault!r}"] += 1
        self._progress.close()

    @property
    def _over(self) -> bool:
        late = time.monotonic() - self._began > self._settings.seconds
        return late or self._stuck or self._faults.total() >= MAX_FAULTS

    async def _ask(self, route: str, body: Json | None = None) -> Any:
        """On a connection that is then closed, so that the server is always seen holding just one."""
        timeout = asyncio.timeout(self._settings.timeout)
        async with timeout, new_session(self._server.url) as session:
            response = await session.request("POST" if body else "GET", route, json=body)
            await expect(response, 200)
            return await (response.json() if body else response.text())

    async def _run_alone(self) -> SoakTraffic:
        words = await self._ask("/tokenize", {"prompt": " ".join(WORDS), "add_special_tokens": False})
        if words["max_model_len"] < MIN_SESSION:
            raise NybbleError(f"a soak needs a --session-len of {MIN_SESSION} or more")
        traffic = SoakTraffic(self._settings.seed, self._settings.cases, words["tokens"])
        for number, case in enumerate(traffic.cases):
            await self._judge.run_alone(case, self._ask, bare=number % 3 > 0 or case in traffic.chats)
        return traffic

    async def _round(self, actions: Iterator[ClientAction], count: int) -> None:
        async def client(clients: Clients, share: Iterator[ClientAction]) -> None:
            while not self._over and (action := next(share, None)):
                await self._perform(clients, action)
                self._progress.update()

        most, self._last_served = self._settings.clients, time.monotonic()
        async with Clients.open(self._server.url, self._settings.timeout) as clients:
            for at_once, requests in ((most, count - count // 5), (min(most, FEW_CLIENTS), count // 5)):
                share = islice(actions, requests)
                await asyncio.gather(*(client(clients, share) for _ in range(at_once)))
        for stray in clients.strays:
            self._faults[f"a WebSocket had a message for no open request: {stray!r:.200}"] += 1

    async def _perform(self, clients: Clients, action: ClientAction) -> None:
        self._sent[action.scenario, action.transport] += 1
        try:
            reply = await self._until_admitted(clients, action)
            if isinstance(action.case, SoakCase):
                self._judge.compare(action.case, reply)
                self._read_whole[action.api] += reply.whole
        except TimeoutError:
            self._faults[f"hang: no end after {self._settings.timeout:g} s ({action.scenario})"] += 1
            self._stuck = True
        except _FAILURES as fault:
            self._faults[str(fault) if isinstance(fault, Fault) else repr(fault)] += 1

    async def _until_admitted(self, clients: Clients, action: ClientAction) -> SoakReply:
        """A client may be refused for any time, as long as others are served."""
        reply, backoff = SoakReply(), 1
        while not self._over:
            began = time.monotonic()
            try:
                async with asyncio.timeout(self._settings.timeout):
                    await clients.perform(action, reply, action.patience * self._usual_wait)
            except Busy as busy:
                self._refusals += 1
                if began - self._last_served > self._settings.timeout:
                    raise TimeoutError from None
                await asyncio.sleep(busy.args[0] * backoff * random.uniform(1, 1.5))
                backoff = min(2 * backoff, MAX_BACKOFF)
                continue
            if reply.whole:
                self._last_served = time.monotonic()
                wait = self._last_served - began
                self._usual_wait += (wait - self._usual_wait) / 16
                self._longest_wait = max(self._longest_wait, wait)
            return reply
        self._sent[action.scenario, action.transport] -= 1
        return reply

    async def _recheck_mismatches(self) -> None:
        while self._judge.mismatches and self._faults.total() < MAX_FAULTS:
            try:
                await self._judge.recheck_one(self._ask)
            except Fault as fault:
                self._faults[str(fault)] += 1

    async def _measure_idle(self) -> None:
        """Wait until the server holds no more than at first, and two readings agree."""
        deadline, last = time.monotonic() + SETTLE_SECONDS, None
        while True:
            now = read_vitals(self._server.pid, await self._ask("/metrics"))
            start: Vitals = self._rounds[0].idle if self._rounds else now
            if (last == now.held and not leaks(start, now)) or time.monotonic() > deadline:
                break
            last = now.held
            await asyncio.sleep(3 * IDLE_SECONDS)  # in which the front collects its garbage
        self._rounds.append(Round(self._sent.total(), time.monotonic() - self._began, now))

    def report(self, start_line: str) -> SoakReport:
        """Once the server has ended, and its log is whole."""
        settings, judge, idles = self._settings, self._judge, [each.idle for each in self._rounds]
        grown = growth(idles[1], idles[-1]) if len(idles) > 2 else {}
        found = next(filter(None, (leaks(idles[0], idle) for idle in reversed(idles))), list[str]())
        leaked = {role: share for role, share in grown.items() if share >= MAX_GROWTH}
        found += [f"leaked memory: the {role} grew by {share:.1%}" for role, share in leaked.items()]
        if self._sent.total() < settings.requests:
            found.append(f"only {self._sent.total():,} of {settings.requests:,} requests were sent")
        found += faults_of(self._server)
        return SoakReport(
            server=start_line,
            seed=settings.seed,
            clients=settings.clients,
            scenarios={name: {way: self._sent[name, way] for way in TRANSPORTS} for name in SCENARIOS},
            apis={api: self._read_whole[api] for api in APIS},
            refusals=self._refusals,
            longest_wait_seconds=self._longest_wait,
            same_answers=judge.same,
            near_ties=judge.near_ties,
            tolerance=judge.tolerance,
            largest_logprob_difference=judge.largest_difference,
            rounds=self._rounds,
            memory_growth=grown,
            faults=dict(Counter(found) + self._faults),
        )


def faults_of(server: Server) -> Iterator[str]:
    """Of one that has ended: its exit status, and the last line of each traceback in its log."""
    if server.status:
        yield f"the server exited with status {server.status}"
    inside = False
    for _, line in server.lines:
        if inside and line[:1].isalpha():
            yield f"the server logged: {line}"
        inside = line.startswith("Traceback") or (inside and line.startswith(" "))
