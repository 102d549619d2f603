"""Streams through the official clients. Each event must have the SDK's type, in the documented order.

The clients themselves build their objects without validating them.
"""

import json
import re

import pydantic
from anthropic.types import Message, RawMessageStreamEvent
from openai.types import responses

RESPONSE_ORDER = re.compile(
    r"created in_progress (output_item.added ("
    r"content_part.added (?P<kind>output|reasoning)_text.(delta (?P=kind)_text.)*done content_part.done "
    r"|function_call_arguments.(delta function_call_arguments.)*done "
    r")output_item.done )+(completed|incomplete)"
)
MESSAGE_ORDER = re.compile(
    r"message_start (content_block_start ((text_delta )*|(thinking_delta )*signature_delta "
    r"|(input_json_delta )*)content_block_stop )+message_delta message_stop"
)
_WHOLE = {"text", "arguments"}
_MESSAGE_EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def validated_response_event(event):
    """By its own class, which is named after its type. To build the union of them all takes seconds."""
    name = event["type"].removeprefix("response.").replace("output_text", "text")
    kind = getattr(responses, f"Response{re.sub('[._]', '', name.title())}Event")
    return kind.model_validate_json(json.dumps(event), strict=True)


async def streamed_response(client, **fields):
    """The final response, which must be what its events add up to."""
    events = [event.to_dict() async for event in await client.responses.create(stream=True, **fields)]
    assert RESPONSE_ORDER.fullmatch(" ".join(event["type"].removeprefix("response.") for event in events))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final = list(map(validated_response_event, events))[-1].response
    assert {event["response"]["id"] for event in events if "response" in event} == {final.id}
    assert events[0]["response"]["output"] == [] and events[0]["response"]["status"] == "in_progress"
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == output
    for index, item in enumerate(output):
        added, *inner, _ = (event for event in events if event.get("output_index") == index)
        assert {added["item"]["id"], *(event["item_id"] for event in inner)} == {item["id"]}
        assert not (added["item"].get("content") or added["item"].get("arguments"))
        deltas = [event for event in inner if "delta" in event]
        (done,) = (event.get("text", event.get("arguments")) for event in inner if event.keys() & _WHOLE)
        whole = item["arguments"] if "arguments" in item else item["content"][0]["text"]
        assert "".join(event["delta"] for event in deltas) == done == whole
        if item["type"] == "message":
            assert [each for event in deltas for each in event["logprobs"]] == item["content"][0]["logprobs"]
    return final


async def streamed_message(client, **fields):
    """The message that the client adds up."""
    names, index = [], -1
    async with client.messages.stream(**fields) as stream:
        async for event in stream:
            if not event.type.startswith(("message_", "content_block_")):  # the client's own additions
                continue
            _MESSAGE_EVENT.validate_json(event.to_json(warnings=False), strict=True)
            names.append(event.delta.type if event.type == "content_block_delta" else event.type)
            index += event.type == "content_block_start"
            assert getattr(event, "index", index) == index
        message = await stream.get_final_message()
    assert MESSAGE_ORDER.fullmatch(" ".join(names)), names
    return Message.model_validate_json(message.to_json(warnings=False), strict=True)
