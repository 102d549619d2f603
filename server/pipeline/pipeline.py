"""A loaded model, called with prompts."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, aclosing, closing
from functools import partial
from numbers import Integral
from typing import Any, Literal, NoReturn, TypeGuard, overload

from tqdm import tqdm

from ... import NybbleError
from . import batch
from .configs import GenerationConfig
from .engine_thread import EngineThread, Work
from .responses import Response, Session
from .translate import Prompt

Prompts = Prompt | Iterable[Prompt]
Turn = str | tuple[Any, Any]
Configs = GenerationConfig | Sequence[GenerationConfig] | None

PROGRESS_FROM = 32  # prompts, for a batch to show a progress bar


class Pipeline(AbstractContextManager["Pipeline"], AbstractAsyncContextManager["Pipeline"]):
    """Made by `pipeline`. Threads and tasks may share it, and their prompts then share the engine's steps."""

    def __init__(self, thread: EngineThread) -> None:
        self._thread = thread
        processor = thread.llm.processor  # if it skips a tower, it refuses an image itself, with the reason
        self._multimodal = processor.is_multimodal or processor.config.skips_tower
        weakref.finalize(self, thread.close)  # also at exit

    @overload
    def infer(
        self, prompts: Prompt, gen_config: Configs = ..., do_preprocess: bool = ..., **more: Any
    ) -> Response: ...
    @overload
    def infer(
        self, prompts: Iterable[Prompt], gen_config: Configs = ..., do_preprocess: bool = ..., **more: Any
    ) -> list[Response]: ...
    def infer(
        self, prompts: Prompts, gen_config: Configs = None, do_preprocess: bool = True, **more: Any
    ) -> Response | list[Response]:
        """One answer for a string, a (text, images) tuple or a list of messages; a list for a list of those.

        `adapter_name` chooses one of the pipeline's LoRA adapters.
        `use_tqdm` shows or hides the progress bar. By default, a terminal shows one for a large batch.
        """
        call = _Call(self._multimodal, prompts, gen_config, do_preprocess, **more)
        with call.progress() as bar, closing(self._thread.stream(call.work)) as deltas:
            for delta in deltas:
                bar.update(call.add(delta))
        return call.result()

    __call__ = batch_infer = infer

    @overload
    async def ainfer(
        self, prompts: Prompt, gen_config: Configs = ..., do_preprocess: bool = ..., **more: Any
    ) -> Response: ...
    @overload
    async def ainfer(
        self, prompts: Iterable[Prompt], gen_config: Configs = ..., do_preprocess: bool = ..., **more: Any
    ) -> list[Response]: ...
    async def ainfer(
        self, prompts: Prompts, gen_config: Configs = None, do_preprocess: bool = True, **more: Any
    ) -> Response | list[Response]:
        call = _Call(self._multimodal, prompts, gen_config, do_preprocess, **more)
        with call.progress() as bar:
            async with aclosing(self._thread.astream(call.work)) as deltas:
                async for delta in deltas:
                    bar.update(call.add(delta))
        return call.result()

    def stream_infer(
        self,
        prompts: Prompts,
        gen_config: Configs = None,
        do_preprocess: bool = True,
        *,
        stream_response: bool = True,
        **more: Any,
    ) -> Generator[Response]:
        """Deltas of the answers as they come, or without `stream_response`, each answer once it is whole."""
        call = _Call(self._multimodal, prompts, gen_config, do_preprocess, **more)
        with closing(self._thread.stream(call.work)) as deltas:
            for delta in deltas:
                if stream_response:
                    yield delta
                elif call.add(delta):
                    yield call.answers[delta.index]

    async def astream_infer(
        self, prompts: Prompts, gen_config: Configs = None, do_preprocess: bool = True, **more: Any
    ) -> AsyncGenerator[Response]:
        call = _Call(self._multimodal, prompts, gen_config, do_preprocess, **more)
        async with aclosing(self._thread.astream(call.work)) as deltas:
            async for delta in deltas:
                yield delta

    @overload
    def chat(
        self,
        prompt: Turn,
        session: Session | None = ...,
        gen_config: GenerationConfig | None = ...,
        stream_response: Literal[False] = ...,
        adapter_name: str | None = ...,
    ) -> Session: ...
    @overload
    def chat(
        self,
        prompt: Turn,
        session: Session | None = ...,
        gen_config: GenerationConfig | None = ...,
        *,
        stream_response: Literal[True],
        adapter_name: str | None = ...,
    ) -> Generator[Response]: ...
    def chat(
        self,
        prompt: Turn,
        session: Session | None = None,
        gen_config: GenerationConfig | None = None,
        stream_response: bool = False,
        adapter_name: str | None = None,
    ) -> Session | Generator[Response]:
        """One turn. It joins the session's history once its reply is whole."""
        session = session or Session()
        deltas = self._turn(prompt, session, gen_config, adapter_name)
        if stream_response:
            return deltas
        list(deltas)
        return session

    def session(self) -> Session:
        """An empty conversation, for a first turn that is streamed."""
        return Session()

    def get_ppl(
        self, input_ids: str | Iterable[int] | Iterable[str | Iterable[int]], adapter_name: str | None = None
    ) -> list[float]:
        """For each text or list of ids, its mean cross-entropy in nats. `math.exp` gives the perplexity."""
        given: list[Any] = [input_ids] if isinstance(input_ids, str) else _listed(input_ids)
        if given and isinstance(given[0], Integral):
            given = [given]
        texts = [text if isinstance(text, str) else _listed(text) for text in given]
        with closing(self._thread.stream(partial(batch.score, texts, adapter_name or ""))) as scores:
            found = dict(tqdm(scores, total=len(texts), unit="text", disable=_hidden(None, len(texts))))
        return [found[index] for index in range(len(texts))]

    def close(self) -> None:
        """End the engine's process, and so free its memory. Calls in progress end with an error."""
        self._thread.close()

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aexit__(self, *error: object) -> None:
        await asyncio.to_thread(self.close)

    def _turn(
        self, prompt: Turn, session: Session, config: GenerationConfig | None, adapter_name: str | None
    ) -> Generator[Response]:
        messages = []
        for asked, answer in session.history:
            messages += [_user_turn(self._multimodal, asked), {"role": "assistant", "content": answer}]
        messages.append(_user_turn(self._multimodal, prompt))
        whole = Response()
        with closing(self.stream_infer(messages, config, adapter_name=adapter_name)) as deltas:
            for delta in deltas:
                if delta.error_message:
                    raise NybbleError(delta.error_message)
                if whole.extend(delta).finish_reason:
                    session.response = whole
                    session.history.append((prompt, whole.text))
                yield delta


class _Call:
    """The arguments of one call, and its answers as they grow."""

    def __init__(
        self,
        multimodal: bool,
        prompts: Prompts,
        gen_config: Configs,
        do_preprocess: bool,
        *,
        use_tqdm: bool | None = None,
        adapter_name: str | None = None,
    ) -> None:
        # To a text model, a tuple of two strings is a batch.
        whole = isinstance(prompts, str) or (_has_images(prompts) and (multimodal or not _all_text(prompts)))
        given: Any = prompts if whole else _listed(prompts)
        self._single = whole or (bool(given) and isinstance(given[0], Mapping))
        listed = [_with_images(multimodal, prompt) for prompt in ([given] if self._single else given)]
        configs = _configs(gen_config, len(listed))
        self.answers = [Response() for _ in listed]
        self.work: Work[Response] = partial(
            batch.generate, listed, configs, do_preprocess, adapter_name or ""
        )
        self._use_tqdm = use_tqdm

    def progress(self) -> tqdm[NoReturn]:
        count = len(self.answers)
        return tqdm(total=count, unit="prompt", disable=_hidden(self._use_tqdm, count))

    def add(self, delta: Response) -> bool:
        """Whether that answer is now whole."""
        return self.answers[delta.index].extend(delta).finish_reason is not None

    def result(self) -> Response | list[Response]:
        return self.answers[0] if self._single else self.answers


def _has_images(prompt: object) -> TypeGuard[tuple[Any, Any]]:
    """Whether it is a text and its images, and not two messages or two prompts of other kinds."""
    if not isinstance(prompt, tuple) or len(prompt) != 2:
        return False
    inner = [item for each in prompt for item in (each if isinstance(each, list | tuple) else [each])]
    return any(isinstance(each, str) for each in prompt) and not any(isinstance(i, Mapping) for i in inner)


def _all_text(prompts: Iterable[object]) -> bool:
    return all(isinstance(each, str) for each in prompts)


def _user_turn(multimodal: bool, prompt: Turn) -> dict[str, Any]:
    if not _has_images(prompt):
        return {"role": "user", "content": prompt}
    if not multimodal:
        raise NybbleError("this is a text model, so a prompt cannot have an image")
    from ..images.local import user_turn

    return user_turn(prompt)


def _with_images(multimodal: bool, prompt: Any) -> Any:
    """A tuple becomes a message, and the images of any message take the form that a request has."""
    messages = [_user_turn(multimodal, prompt)] if _has_images(prompt) else prompt
    if not multimodal or not isinstance(messages, list | tuple):
        return messages
    from ..images.local import with_sources

    return list(map(with_sources, messages))


def _configs(given: Configs, count: int) -> list[GenerationConfig]:
    configs = list(given) if isinstance(given, Sequence) else [given or GenerationConfig()]
    for config in configs:
        if not isinstance(config, GenerationConfig):
            raise NybbleError(
                "gen_config must be nybble's GenerationConfig, or a list with one for each prompt"
            )
        config.check()
    if isinstance(given, Sequence) and len(configs) != count:
        raise NybbleError(f"there are {count} prompts and {len(configs)} generation configs")
    return configs if isinstance(given, Sequence) else configs * count


def _listed(items: Any) -> list[Any]:
    """An array or a tensor gives Python's own numbers and strings."""
    if isinstance(items, Mapping | bytes) or not isinstance(items, Iterable):
        raise NybbleError(f"expected a string or a list, not {type(items).__name__}")
    return list(items.tolist() if hasattr(items, "tolist") else items)


def _hidden(use_tqdm: bool | None, count: int) -> bool | None:
    """To tqdm, None means hidden unless on a terminal."""
    return (count < PROGRESS_FROM or None) if use_tqdm is None else not use_tqdm
