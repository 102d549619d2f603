"""Self-calibration: the model generates its own calibration text, by unfiltered sampling."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ... import NybbleError
from ...gpu.backend import Backend
from ...gpu.sampling import Sampling
from ...models.config import read_config
from ...quant.weights.calibration import Calibration
from ...server.engine.ipc.messages import EngineOptions, Generate
from ...server.engine.loop import StepLoop
from ...server.engine.startup.start import start_runner
from ...server.text.templates.template import ConversationRefused
from ...server.text.tokenizer.tokenizer import Tokenizer
from .windows import Sizes, vocabulary_digest

SOURCE = "the model's own text"
SLOTS, RECURRENT_SLOTS = 256, 16  # a recurrent state may take 150 MB
# Left to itself a model keeps to a few subjects. Windows take turns: a text to continue, then a request.
OPENINGS = (
    "The history of",
    "In 1962, the",
    "She opened the door and",
    "= Career =\n",
    "def ",
    "According to a report published on Tuesday,",
    "Abstract. We",
    "The film was released in",
    "I have been",
    "The species is",
    "Chapter 3\n",
    "The city lies",
    "Let x be",
    "The team won",
    "Le gouvernement",
    "中国的",
)
REQUESTS = (
    "Write a short story with dialogue.",
    "Write a program that solves a useful problem, and explain it.",
    "Describe a historical event in detail, with names and dates.",
    "Make up a word problem in arithmetic, and solve it step by step.",
    "Explain an idea from science to a student.",
    "Write an email to a colleague about a delayed project.",
    "Compare two products in a table, and give the result as JSON.",
    "请介绍一座城市的历史和文化。",
)


def write_text(folder: Path, tokenizer: Tokenizer, sizes: Sizes, backend: Backend) -> Calibration:
    """Seeded, so a device writes the same each time. Generation continues past EOS."""
    texts = [_prompt(tokenizer, n)[: sizes.length - 1] for n in range(sizes.samples + sizes.held_out)]
    if texts:
        slots = RECURRENT_SLOTS if read_config(folder).is_recurrent else SLOTS
        limits: dict[str, Any] = {"session_len": sizes.length, "max_batch_size": min(len(texts), slots)}
        limits["snapshots"] = 0  # no two texts share a page
        limits["tune"] = False  # a timing would decide the last bits
        options = EngineOptions(folder=str(folder), known_tokens=tokenizer.vocabulary.known_tokens, **limits)
        _continue(options, backend, texts, sizes.length)
        backend.release()  # a GPU gets its memory back for quantizing
    windows = np.array(texts, np.int32).reshape(-1, sizes.length)
    calibrated_on, held_out = np.split(windows, [sizes.samples])
    return Calibration(calibrated_on, held_out, SOURCE, vocabulary_digest(tokenizer))


def _prompt(tokenizer: Tokenizer, number: int) -> list[int]:
    if number % 3 == 2 and tokenizer.template:
        with suppress(ConversationRefused):
            request = REQUESTS[number // 3 % len(REQUESTS)]
            return tokenizer.encode(tokenizer.template.render([{"role": "user", "content": request}]))
    ids = tokenizer.encode(OPENINGS[number % len(OPENINGS)])
    return tokenizer.missing_prefix(ids) + ids


def _continue(options: EngineOptions, backend: Backend, texts: list[list[int]], length: int) -> None:
    try:
        loop = StepLoop(start_runner(options, backend)[0])
    except NybbleError as error:
        raise NybbleError(
            "to write its own calibration text the whole model must be served, so give --calib-dataset "
            f"instead, such as wikitext2. Serving failed: {error}"
        ) from None
    for id, text in enumerate(texts):
        loop.add(Generate(id, list(text), length - len(text), Sampling(seed=id)))
    total = sum(length - len(text) for text in texts)
    with tqdm(desc="Writing text", total=total, unit="token", leave=False, disable=None) as bar:
        while loop.busy:
            for output in loop.step():
                if output.error:
                    raise NybbleError(f"the model cannot write calibration text: {output.error}")
                texts[output.id] += [token.id for token in output.tokens]
                bar.update(len(output.tokens))
