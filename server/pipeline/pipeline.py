"""A loaded model, called with prompts."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from numbers import Integral
from typing import Any, Literal, NoReturn, Self, TypeGuard, overload

from tqdm import tqdm

from ... import NybbleError
from . import batch
from .batch import Prompt
from .configs import GenerationConfig
from .host import Host, Work
from .responses import Response, Session

Prompts = Prompt | Iterable[Prompt]
Turn = str | tuple[Any, Any]
Configs = GenerationConfig | Sequence[GenerationConfig] | None

PROGRESS_FROM = 32  # prompts, for a batch to show a progress bar


class Pipeline:
    """Made by `pipeline`. Threads and tasks may share it, and their prompts then share the engine's steps."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._sees = host.service.model.sees
        weakref.finalize(self, host.close)  # also at exit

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

        `use_tqdm` shows or hides the progress bar. By default, a terminal shows one for a large batch.
        """
        call = _Call(self._sees, prompts, gen_config, do_preprocess, **more)
        with call.progress() as bar, closing(self._host.stream(call.work)) as pieces:
            for piece in pieces:
                bar.update(call.add(piece))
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
        call = _Call(self._sees, prompts, gen_config, do_preprocess, **more)
        with call.progress() as bar:
            async with aclosing(self._host.astream(call.work)) as pieces:
                async for piece in pieces:
                    bar.update(call.add(piece))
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
        """Pieces of the answers as they come, or without `stream_response`, each answer once it is whole."""
        call = _Call(self._sees, prompts, gen_config, do_preprocess, **more)
        with closing(self._host.stream(call.work)) as pieces:
            for piece in pieces:
                if stream_response:
                    yield piece
                elif call.add(piece):
                    yield call.answers[piece.index]

    async def astream_infer(
        self, prompts: Prompts, gen_config: Configs = None, do_preprocess: bool = True, **more: Any
    ) -> AsyncGenerator[Response]:
        call = _Call(self._sees, prompts, gen_config, do_preprocess, **more)
        async with aclosing(self._host.astream(call.work)) as pieces:
            async for piece in pieces:
                yield piece

    @overload
    def chat(
        self,
        prompt: Turn,
        session: Session | None = ...,
        gen_config: GenerationConfig | None = ...,
        stream_response: Literal[False] = ...,
    ) -> Session: ...
    @overload
    def chat(
        self,
        prompt: Turn,
        session: Session | None = ...,
        gen_config: GenerationConfig | None = ...,
        *,
        stream_response: Literal[True],
    ) -> Generator[Response]: ...
    def chat(
        self,
        prompt: Turn,
        session: Session | None = None,
        gen_config: GenerationConfig | None = None,
        stream_response: bool = False,
    ) -> Session | Generator[Response]:
        """One turn. It joins the session's history once its reply is whole."""
        session = session or Session()
        pieces = self._turn(prompt, session, gen_config)
        if stream_response:
            return pieces
        list(pieces)
        return session

    def session(self) -> Session:
        """An empty conversation, for a first turn that is streamed."""
        return Session()

    def get_ppl(self, input_ids: str | Iterable[int] | Iterable[str | Iterable[int]]) -> list[float]:
        """For each text or list of ids, its mean cross-entropy in nats. `math.exp` gives the perplexity."""
        given: list[Any] = [input_ids] if isinstance(input_ids, str) else _listed(input_ids)
        if given and isinstance(given[0], Integral):
            given = [given]
        texts = [text if isinstance(text, str) else _listed(text) for text in given]
        with closing(self._host.stream(partial(batch.score, texts))) as scores:
            found = dict(tqdm(scores, total=len(texts), unit="text", disable=_hidden(None, len(texts))))
        return [found[index] for index in range(len(texts))]

    def close(self) -> None:
        """End the engine's process, and so free its memory. Calls in progress end with an error."""
        self._host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *fault: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *fault: object) -> None:
        await asyncio.to_thread(self.close)

    def _turn(self, prompt: Turn, session: Session, config: GenerationConfig | None) -> Generator[Response]:
        messages = []
        for asked, answer in session.history:
            messages += [_user_turn(self._sees, asked), {"role": "assistant", "content": answer}]
        messages.append(_user_turn(self._sees, prompt))
        whole = Response()
        with closing(self.stream_infer(messages, config)) as pieces:
            for piece in pieces:
                if piece.error_message:
                    raise NybbleError(piece.error_message)
                if whole.extend(piece).finish_reason:
                    session.response = whole
                    session.history.append((prompt, whole.text))
                yield piece


class _Call:
    """The arguments of one call, and its answers as they grow."""

    def __init__(
        self,
        sees: bool,
        prompts: Prompts,
        gen_config: Configs,
        do_preprocess: bool,
        *,
        use_tqdm: bool | None = None,
        adapter_name: str | None = None,
    ) -> None:
        if adapter_name:
            raise NybbleError("LoRA adapters are not served; merge one into the model first")
        # To a text model, a tuple of two strings is a batch.
        whole = isinstance(prompts, str) or (_has_images(prompts) and (sees or not _all_text(prompts)))
        given: Any = prompts if whole else _listed(prompts)
        self._single = whole or (bool(given) and isinstance(given[0], Mapping))
        listed = [_with_images(sees, prompt) for prompt in ([given] if self._single else given)]
        configs = _configs(gen_config, len(listed))
        self.answers = [Response() for _ in listed]
        self.work: Work[Response] = partial(batch.generate, listed, configs, do_preprocess)
        self._use_tqdm = use_tqdm

    def progress(self) -> tqdm[NoReturn]:
        count = len(self.answers)
        return tqdm(total=count, unit="prompt", disable=_hidden(self._use_tqdm, count))

    def add(self, piece: Response) -> bool:
        """Whether that answer is now whole."""
        return self.answers[piece.index].extend(piece).finish_reason is not None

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


def _user_turn(sees: bool, prompt: Turn) -> dict[str, Any]:
    if not _has_images(prompt):
        return {"role": "user", "content": prompt}
    if not sees:
        raise NybbleError("this is a text model, so a prompt cannot have an image")
    from ..images.local import user_turn

    return user_turn(prompt)


def _with_images(sees: bool, prompt: Any) -> Any:
    """A tuple becomes a message, and the images of any message take the form that a request has."""
    messages = [_user_turn(sees, prompt)] if _has_images(prompt) else prompt
    if not sees or not isinstance(messages, list | tuple):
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
