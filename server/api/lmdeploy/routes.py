"""LMDeploy's own routes: /v1/encode, /generate and /get_ppl."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from ...generate.model import Model
from ...generate.parts import Part, join
from ...generate.raw import RawReply, accept_raw, accept_scoring, cross_entropy
from ...generate.reply import Send
from ...generate.service import Service
from ...http.post import Route
from ...http.record import Record
from ...http.sse import Stream
from ...limits import MAX_CHOICES
from ..openai.choices import LOWEST_LOGPROB
from ..openai.errors import ApiError
from ..openai.messages import Message
from ..openai.requests import GenerationRequest, Request, ScheduledRequest

# Those of LMDeploy's /generate of 2023, which kept sessions on the server; and its images.
REFUSED_FIELDS = ("instance_id", "sequence_start", "sequence_end", "request_output_len", "image_data")


class EncodeRequest(Request, kw_only=True):
    renamed: ClassVar = {"add_special_tokens": "add_bos"}

    input: str | Annotated[list[str], Meta(max_length=MAX_CHOICES)]
    do_preprocess: bool = False  # make each text a user's turn
    add_bos: bool = True


class Encoded(msgspec.Struct):
    input_ids: list[Any]  # a list of ids for each text, if the input was a list
    length: int | list[int]


class PplRequest(ScheduledRequest, kw_only=True):
    input: str | list[int]
    add_special_tokens: bool = True


class Ppl(msgspec.Struct):
    ppl: float


class GenerateRequest(GenerationRequest, kw_only=True):
    renamed: ClassVar = {"max_completion_tokens": "max_tokens"}

    prompt: str | None = None
    add_special_tokens: bool = True
    input_ids: list[int] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] = 128
    return_logprob: bool = False
    session_id: int = -1  # a handle for aborting, which closing the connection does here


class Ending(msgspec.Struct):
    type: str


class MetaInfo(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int  # so far
    finish_reason: Ending | None
    output_token_logprobs: list[tuple[float, int]] | None


class Generated(msgspec.Struct):
    """A whole answer, or in a stream what is new."""

    text: str
    output_ids: list[int]
    meta_info: MetaInfo


async def encode(service: Service, body: dict[str, Any], size: int, record: Record) -> Encoded:
    return await service.work(_encode, service.read(body, EncodeRequest), size, record)


def _encode(request: EncodeRequest, model: Model, session_len: int) -> Encoded:
    def ids_of(text: str) -> list[int]:
        if request.do_preprocess:
            return model.chat_prompt([Message("user", text)], [], {}, add_opening=request.add_bos).ids
        ids = model.tokenizer.encode(text)
        return model.tokenizer.missing_opening(ids) + ids if request.add_bos else ids

    if isinstance(request.input, str):
        ids = ids_of(request.input)
        return Encoded(ids, len(ids))
    lists = list(map(ids_of, request.input))
    return Encoded(lists, list(map(len, lists)))


async def get_ppl(service: Service, body: dict[str, Any], size: int, record: Record) -> Ppl:
    request = service.read(body, PplRequest)
    scoring = await accept_scoring(service, request.input, size, record, _shared(request, ScheduledRequest))
    body.clear()  # parsed JSON can take many times its size
    request.input = ""
    return Ppl(await cross_entropy(scoring))


async def generate(service: Service, body: dict[str, Any], size: int, record: Record) -> Generated | Stream:
    if name := next((name for name in REFUSED_FIELDS if body.get(name) is not None), None):
        raise ApiError(
            f"`{name}` is not supported. Send the whole text as `prompt`, with `max_tokens`.",
            param=name,
            code="unsupported_parameter",
        )
    request = service.read(body, GenerateRequest)
    if (request.prompt is None) == (request.input_ids is None):
        raise ApiError("Give either `prompt` or `input_ids`.", param="prompt")
    shared = _shared(request, GenerationRequest)
    prompt = request.input_ids if request.prompt is None else request.prompt
    raw = await accept_raw(service, shared | {"prompt": prompt}, request.max_tokens, size, record)
    body.clear()  # parsed JSON can take many times its size
    request.prompt = request.input_ids = None
    return partial(_stream, raw, request) if request.stream else await _whole(raw, request)


def _shared(request: GenerateRequest | PplRequest, base: type[Request]) -> dict[str, Any]:
    """The fields that a completion has too."""
    names = (*base.__struct_fields__, "add_special_tokens")
    return {name: msgspec.to_builtins(getattr(request, name)) for name in names}


async def _stream(raw: RawReply, request: GenerateRequest, send: Send) -> None:
    await raw.run(lambda part, so_far: send(msgspec.json.encode(_generated(part, so_far, raw, request))))


async def _whole(raw: RawReply, request: GenerateRequest) -> Generated:
    parts = []

    async def keep(part: Part, so_far: int) -> None:
        parts.append(part)

    await raw.run(keep)
    whole = join(parts)
    return _generated(whole, len(whole.tokens), raw, request)


def _generated(part: Part, so_far: int, raw: RawReply, request: GenerateRequest) -> Generated:
    logprobs = [(max(token.logprob, LOWEST_LOGPROB), token.id) for token in part.tokens]
    ending = Ending(part.finish) if part.finish else None
    info = MetaInfo(raw.prompt_tokens, so_far, ending, logprobs if request.return_logprob else None)
    return Generated(part.text, [token.id for token in part.tokens], info)


LMDEPLOY_ROUTES: dict[str, Route] = {"/v1/encode": encode, "/generate": generate, "/get_ppl": get_ppl}
