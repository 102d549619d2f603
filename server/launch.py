"""The one way to start an engine: for `serve`, `chat` and `pipeline`.

The two processes start side by side. The engine's is spawned first, and only then does the front process
import Jinja and tokenizers and load the tokenizer, while the other imports its own and loads the weights.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import NybbleError
from .adapters import resolve_served
from .engine.ipc.client import Engine
from .engine.ipc.messages import OWN_ADAPTER, EngineOptions, TokenBytes
from .engine.startup.milestones import finished
from .generate.names import ModelNames
from .text.templates.choice import TemplateChoice

if TYPE_CHECKING:
    from ..models.config import ModelConfig
    from .generate.inputs import InputProcessor
    from .generate.llm import AsyncLLM

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class LaunchOptions:
    engine: EngineOptions  # whose `folder` may still be a hub id
    names: Sequence[str]  # that /v1/models lists; replies carry the first
    template: TemplateChoice = field(default_factory=TemplateChoice)
    media_domains: Sequence[str] | None = ()  # see `InputProcessor`
    download_dir: str | None = None
    unlisted_names: Sequence[str] = ()  # that requests may use too
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # a request's own override these
    sampling: Mapping[str, Any] = field(default_factory=dict)  # defaults, in place of the checkpoint's


class Fetched(NamedTuple):
    folder: Path
    config: ModelConfig
    engine: EngineOptions  # with folders in place of hub ids


def fetch(options: LaunchOptions) -> Fetched:
    """Download the checkpoint if need be, and read its config. A fault in it is then reported only once."""
    from ..models.config import for_task, read_config

    engine = options.engine
    ModelNames(options.names, options.unlisted_names, engine.adapters or ())  # which refuses a clash
    # On a cluster the nodes that get ranks fetch the weights, and this may not be one of them.
    weights = not engine.random_weights and engine.executor != "ray"
    engine = resolve_served(engine, weights=weights, cache=options.download_dir)
    config = read_config(folder := Path(engine.folder), engine.hf_overrides, base=engine.is_adapted)
    config = _suited(for_task(config, folder, engine.task, engine.pooling), engine)
    if engine.random_weights:
        log.info("The weights are random, so every answer will be nonsense")
    return Fetched(folder, config, engine)


def _suited(config: ModelConfig, engine: EngineOptions) -> ModelConfig:
    """The config under the flags. One error names all that the model cannot take."""
    from ..models.checkpoint.quantization import check_model_format
    from ..models.config import check_session, for_images, for_session
    from ..models.sharding import split_model

    faults: list[str] = []

    @contextmanager
    def noted() -> Iterator[None]:
        try:
            yield
        except NybbleError as error:
            faults.append(str(error))

    with noted():
        config = for_images(config, engine.max_image_tokens)
    with noted():
        check_model_format(engine.model_format, config.quantization)
    with noted():
        check_session(for_session(config, engine.session_len), engine.session_len)
    if engine.tp > 1:
        with noted():
            split_model(config, engine.tp)
    if faults:
        raise NybbleError(". ".join(faults))
    return config


async def launch(options: LaunchOptions, fetched: Fetched | None = None) -> AsyncLLM:
    """Return once the engine has passed its self-check. A failed or cancelled launch leaves no process.

    It may leave a download's thread, which cannot be stopped. A caller that minds that calls `fetch` itself.
    """
    checkpoint = asyncio.create_task(asyncio.to_thread(lambda: fetched or fetch(options)))

    async def engine_options() -> EngineOptions:
        return (await checkpoint).engine

    async def load() -> InputProcessor:
        return await asyncio.to_thread(_load_processor, options, await checkpoint)

    async def pieces() -> TokenBytes:
        vocabulary = (await processor).tokenizer.vocabulary
        return TokenBytes(vocabulary.pieces, vocabulary.special_ids, vocabulary.known_tokens)

    processor = asyncio.create_task(load())
    messages = asyncio.create_task(engine_options()), asyncio.create_task(pieces())
    try:
        engine = await Engine.start(*messages)
    except BaseException:  # the first error is the one to report
        for task in (*messages, processor, checkpoint):
            task.cancel()
        await asyncio.gather(*messages, processor, checkpoint, return_exceptions=True)
        raise
    # On a cluster, only the engine may have seen which tensors there are.
    if processor.result().is_multimodal and not engine.ready.has_encoder:
        await engine.close()
        raise NybbleError("config.json describes an encoder that the weights lack: give --max-image-tokens 0")
    from .generate.llm import AsyncLLM

    adapters = checkpoint.result().engine.adapters or ()
    return AsyncLLM(options.names, processor.result(), engine, options.unlisted_names, adapters)


def _load_processor(options: LaunchOptions, fetched: Fetched) -> InputProcessor:
    from .generate.inputs import InputProcessor
    from .text.templates.of_adapters import with_adapters_template

    folder, config, engine = fetched
    adapters = {name: Path(it) for name, it in (engine.adapters or {}).items()}
    template = with_adapters_template(options.template, folder, adapters.pop(OWN_ADAPTER, None), adapters)
    processor = InputProcessor(
        folder, template, options.media_domains, config, options.template_kwargs, options.sampling
    )
    finished("tokenizer")
    return processor
