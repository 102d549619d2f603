"""Feeds damaged inputs to a parser, which must give a right result or a NybbleError, within caps.

    cd tests; python -m fuzz [TARGET...] --seconds 60 --seed 1    mutations from a seed
    python -m fuzz TARGET --seconds 60 --guided                   led by coverage; needs atheris
    python -m fuzz TARGET --replay FILE                           one finding again, with its traceback

Findings are written to the folder of --out. After a crash of the interpreter, its input is `current` there.
"""

import argparse
import logging
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path

from .mutation import mutate

MEMORY_BYTES = 2 << 30  # that a process may write to
CASE_SECONDS = 5.0  # of CPU time
MAX_INPUT_BYTES = 1 << 16
TARGETS = {
    **dict.fromkeys(
        ("safetensors_header", "shard_index", "torch_file", "torch_pickle", "config"), "checkpoints"
    ),
    **dict.fromkeys(
        ("sentencepiece_model", "tiktoken_model", "tokenizer_settings", "tokenizer_json"), "text"
    ),
    **dict.fromkeys(("template", "message"), "text"),
    "request": "requests",
}


class TooSlow(BaseException):
    """No `except Exception` in the product can take this for a fault of the input."""


def attempt(check, data):
    """Whether the input was accepted. A check refuses one by a NybbleError, or by returning False."""
    from nybble import NybbleError  # only now, so that atheris sees it imported

    signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
    try:
        return check(data) is not False
    except NybbleError as error:
        assert 0 < len(str(error).encode()) < 4000 and not isinstance(error.__context__, MemoryError)
        return False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def seeded(name, seeds, check, options):
    """Inputs that were accepted are changed further. Returns the number of distinct findings."""
    rng, pool, places = random.Random(f"{name} {options.seed}"), list(seeds), set()
    count, accepted, deadline = 0, 0, time.monotonic() + options.seconds
    assert any([attempt(check, seed) for seed in seeds]), "no seed is accepted"  # noqa: C419
    while count < options.count if options.count else time.monotonic() < deadline:
        count += 1
        data = mutate(rng.choice(pool if rng.random() < 0.5 else seeds), seeds, rng)[:MAX_INPUT_BYTES]
        (options.out / "current").write_bytes(data)
        try:
            if attempt(check, data):
                accepted += 1
                pool = [*pool[-200:], data] if len(data) < 2 * max(map(len, seeds)) else pool
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (place := f"{type(error).__name__} at {frame.filename}:{frame.lineno}") not in places:
                places.add(place)
                kept = (options.out / "current").rename(options.out / f"{name}-{options.seed}-{count}")
                print(f"{kept}: {place}: {str(error)!a:.300}", flush=True)
    print(f"{name}: {count} inputs, {accepted} accepted, {len(places)} findings", flush=True)
    return len(places)


def guided(name, seeds, check, options):
    """libFuzzer ends the process, at the first finding or when the time is up."""
    import atheris

    def mutator(data, most, seed):
        return (mutate(data, seeds, random.Random(seed)) if seed % 4 else atheris.Mutate(data, most))[:most]

    corpus = options.out / f"{name}-corpus"
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = {"max_total_time": int(options.seconds), "max_len": MAX_INPUT_BYTES, "len_control": 0}
    flags |= {
        "seed": options.seed,
        "artifact_prefix": f"{options.out}/{name}-",
        "verbosity": 0,
        "print_final_stats": 1,
    }
    arguments = [name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, lambda data: attempt(check, data) and None, custom_mutator=mutator)
    atheris.Fuzz()


def read_options():
    parser = argparse.ArgumentParser(
        "fuzz", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=60, help="for each target")
    parser.add_argument("--count", type=int, help="of inputs for each target, in place of a time")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "build/fuzz")
    parser.add_argument("--guided", action="store_true")
    parser.add_argument("--replay", type=Path)
    options = parser.parse_args()
    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"there is no target {min(unknown)}; they are {', '.join(TARGETS)}")
    if (options.guided or options.replay) and len(options.targets) != 1:
        parser.error("--guided and --replay take one target")
    if options.guided and options.targets == ["request"]:
        parser.error("the server has a process of its own, whose coverage cannot guide")
    return options


def too_slow(*_):
    raise TooSlow


def main():
    options, findings = read_options(), 0
    options.out.mkdir(parents=True, exist_ok=True)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, too_slow)
    logging.disable()
    for name in options.targets or TARGETS:
        watching = (
            import_module("atheris").instrument_imports(["nybble"]) if options.guided else nullcontext()
        )
        with watching:
            target = contextmanager(getattr(import_module(f"fuzz.{TARGETS[name]}"), name))
        with tempfile.TemporaryDirectory() as folder, target(Path(folder)) as (seeds, check):
            if options.replay:
                print("accepted" if attempt(check, options.replay.read_bytes()) else "refused")
            else:
                findings += (guided if options.guided else seeded)(name, seeds, check, options)
    sys.exit(1 if findings else 0)


main()
