"""Changes to an input: blind ones to its bytes, and where it is JSON, ones that keep it so."""

import json
import re
from contextlib import suppress

NUMBERS = [
    0,
    1,
    -1,
    2,
    7,
    8,
    64,
    255,
    256,
    2**16,
    2**31 - 1,
    2**31,
    2**32,
    2**63,
    2**64,
    -(2**63) - 1,
    10**400,
]
VALUES = [
    *(None, True, False, 0.5, -0.0, 1e-30, 1e-320, 1e30, 1e308, float("inf"), float("nan")),
    *("", " ", "0", "\0", "\ud800", "\x1b[2J", "é😀", "%s{}", "..", "(", "a" * 2000, "9" * 5000),
    *([], {}, [[]], [None], [""], [0] * 70, {"": {}}),
    *NUMBERS,
]
WORD = re.compile(rb"\w+|\s+|.", re.DOTALL)


def mutate(data, seeds, rng):
    for _ in range(rng.choice((1, 1, 1, 2, 2, 4))):
        other = rng.choice(seeds)
        data = (rng.random() < 0.9 and _as_json(data, other, rng)) or _as_bytes(data, other, rng)
    return data


def _as_bytes(data, other, rng):
    at = rng.randrange(len(data) + 1)
    span, start = rng.choice((1, 1, 2, 4, 8, 32)), rng.randrange(len(other) + 1)
    match rng.randrange(8):
        case 0:
            return data[:at] + bytes([rng.randrange(256)]) + data[at + 1 :]
        case 1:
            return (
                data[:at] + bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1]) + data[at + 1 :]
            )
        case 2:
            return data[:at] + (rng.choice(NUMBERS) % 256**span).to_bytes(span, "little") + data[at + span :]
        case 3:
            return data[:at] + data[at + span :] if rng.random() < 0.8 else data[:at]
        case 4:
            return data[:at] + data[at : at + span] * rng.choice((1, 3, 300, 2000)) + data[at:]
        case 5:
            return data[:at] + other[start : start + 4 * span] + data[at:]
    words = WORD.findall(data) or [b""]
    at = rng.randrange(len(words))
    alike = [word for word in WORD.findall(other[:4096]) if word[:1].isalpha() == words[at][:1].isalpha()]
    words[at] = b"%d" % rng.choice(NUMBERS) if words[at].isdigit() or not alike else rng.choice(alike)
    return b"".join(words)


def _as_json(data, other, rng):
    with suppress(ValueError, RecursionError, IndexError):
        root = [json.loads(data)]
        holder, key = _place(root, rng)
        donor, name = _place([json.loads(other)], rng)
        match rng.randrange(8):
            case 0:
                del holder[key]
            case 1:
                holder[key] = donor[name]
            case 2 | 3 if isinstance(holder, dict):
                holder[str(name)] = donor[name] if rng.random() < 0.7 else rng.choice(VALUES)
            case 4 if isinstance(holder[key], str):
                holder[key] = _as_bytes(holder[key].encode(), other, rng).decode(errors="ignore")
            case 5 if type(holder[key]) in (int, float):
                holder[key] = rng.choice((holder[key] + 1, -holder[key], rng.choice(NUMBERS)))
            case 5:
                for _ in range(rng.choice((1, 1, 1, 60, 250, 900))):
                    holder[key] = [holder[key]]
            case _:
                holder[key] = rng.choice(VALUES)
        return json.dumps(root[0]).encode()
    return None


def _place(holder, rng):
    """A container and a key in it, by a walk from the top, or a long list would get all the changes."""
    key = 0
    while isinstance(holder[key], list | dict) and holder[key] and rng.random() < (0.75 if key else 0.95):
        holder = holder[key]
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    return holder, key
