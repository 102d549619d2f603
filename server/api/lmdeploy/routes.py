"""LMDeploy's own routes: /v1/encode, /generate and /get_ppl."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ...generate.context import RequestContext
from ...generate.errors import RequestError, unsupported
from ...generate.llm import AsyncLLM
from ...generate.parts import Part
from ...generate.request import GenerationRequest, Json
from ...generate.stream import OutputStream, cross_entropy
from ...http.route import Result, Send
from ...limits import MAX_CHOICES
from ..openai.choices import LOWEST_LOGPROB
from ..openai.fields import read_fields
from ..openai.requests import GenerationFields, Priority, Salt
from ..openai.tokens import json_list

# Those of LMDeploy's /generate of 2023, which kept sessions on the server; and its images.
REFUSED_FIELDS = ("instance_id", "sequence_start", "sequence_end", "request_output_len", "image_data")


class EncodeRequest(msgspec.Struct, kw_only=True):
    model: str = ""
    input: str | Annotated[list[str], Meta(max_length=MAX_CHOICES)]
    do_preprocess: bool = False  # make each text a user's turn
    add_bos: bool = True


class Encoded(msgspec.Struct):
    input_ids: list[Any]  # a list of ids for each text, if the input was a list
    length: int | list[int]


class PplRequest(msgspec.Struct, kw_only=True):
    model: str = ""
    input: str | list[int]
    add_special_tokens: bool = True
    priority: Priority = 0
    cache_salt: Salt = ""


class Ppl(msgspec.Struct):
    ppl: float


class GenerateRequest(GenerationFields, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    input_ids: list[int] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] = 128
    return_logprob: bool = False
    session_id: int = -1  # a handle for aborting, which closing the connection does here

    def translate(self) -> GenerationRequest:
        if (self.prompt is None) == (self.input_ids is None):
            raise RequestError("Give either `prompt` or `input_ids`.", param="prompt")
        if self.n != 1:
            raise RequestError("`n` must be 1 here. Send the prompt once for each answer.", param="n")
        return self.neutral(
            inputs=[self.input_ids if self.prompt is None else self.prompt],
            add_special_tokens=self.add_special_tokens,
            max_tokens=self.max_tokens,
            clamp_max_tokens=True,
            omit_stop_token=True,
        )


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


async def encode(llm: AsyncLLM, body: Json, context: RequestContext) -> Encoded:
    """LMDeploy's: texts to token ids"""
    read = partial(read_fields, llm, body, EncodeRequest, add_special_tokens="add_bos")
    request = await llm.parse(read, context)
    processor, add_bos = llm.processor, request.add_bos

    def ids_of(text: str) -> list[int]:
        if request.do_preprocess:
            return processor.chat_prompt([{"role": "user", "content": text}], [], {}, add_bos=add_bos).ids
        ids = processor.tokenizer.encode(text)
        return processor.tokenizer.missing_prefix(ids) + ids if add_bos else ids

    def encode_all() -> Encoded:
        if isinstance(request.input, str):
            return Encoded(json_list(ids := ids_of(request.input)), len(ids))
        return Encoded(list(map(json_list, lists := list(map(ids_of, request.input)))), list(map(len, lists)))

    return await llm.tokenize(encode_all, context)


async def get_ppl(llm: AsyncLLM, body: Json, context: RequestContext) -> Result:
    """LMDeploy's: a text's mean cross-entropy"""
    fields = await llm.parse(lambda: read_fields(llm, body, PplRequest), context)
    request = GenerationRequest(
        inputs=[fields.input],
        model=fields.model,
        add_special_tokens=fields.add_special_tokens,
        max_tokens=0,
        score_prompt=True,
        priority=fields.priority,
        cache_salt=fields.cache_salt.encode(),
        field_names={"prompt": "input"},
    )
    return _score(await llm.generate(request, context))


async def _score(output: OutputStream) -> Ppl:
    return Ppl(await cross_entropy(output))


async def generate(llm: AsyncLLM, body: Json, context: RequestContext) -> Result:
    """LMDeploy's: continue a text"""
    if name := next((name for name in REFUSED_FIELDS if body.get(name) is not None), None):
        raise unsupported(name, "Send the whole text as `prompt`, with `max_tokens`.")

    def read() -> tuple[GenerationRequest, bool, bool]:
        fields = read_fields(llm, body, GenerateRequest, max_completion_tokens="max_tokens")
        return fields.translate(), fields.stream, fields.return_logprob

    request, streams, logprobs = await llm.parse(read, context)
    output = await llm.generate(request, context)
    return partial(_stream, output, logprobs) if streams else _whole(output, logprobs)


async def _stream(output: OutputStream, logprobs: bool, send: Send) -> None:
    so_far = 0

    async def send_part(index: int, part: Part) -> None:
        nonlocal so_far
        so_far += len(part.tokens)
        await send(msgspec.json.encode(_generated(output, part, so_far, logprobs)))

    await output.run(send_part)


async def _whole(output: OutputStream, logprobs: bool) -> Generated:
    whole = await output.collect()
    return _generated(output, whole, len(whole.tokens), logprobs)


def _generated(output: OutputStream, part: Part, so_far: int, logprobs: bool) -> Generated:
    scores = [(max(token.logprob, LOWEST_LOGPROB), token.id) for token in part.tokens] if logprobs else None
    info = MetaInfo(
        output.request.prompt_tokens, so_far, Ending(part.finish) if part.finish else None, scores
    )
    return Generated(part.text, [token.id for token in part.tokens], info)
