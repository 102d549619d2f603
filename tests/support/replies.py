"""Puts a stream's chunks together as a client does."""


def gather(replies):
    """What each choice comes to, by index, from the chunks of a stream or a list of one plain reply."""
    choices = {}
    for choice in (choice for reply in replies for choice in reply["choices"]):
        empty = {"content": "", "reasoning": "", "calls": [], "finish": None}
        whole = choices.setdefault(choice["index"], empty)
        assert whole["finish"] is None, "a chunk came after the last"
        said = choice.get("delta") or choice.get("message") or {"content": choice["text"]}
        whole["content"] += said.get("content") or ""
        whole["reasoning"] += said.get("reasoning_content", "")
        whole["finish"] = choice["finish_reason"]
        for piece in said.get("tool_calls", ()):
            _add_piece(whole["calls"], piece)
    return [choices[index] for index in range(len(choices))]


def _add_piece(calls, piece):
    index, function = piece.get("index", len(calls)), piece["function"]
    if index == len(calls):
        assert piece["id"] and piece["type"] == "function"
        calls.append((function["name"], function["arguments"]))
    else:
        assert "id" not in piece and "name" not in function, "clients join a repeated id or name"
        calls[index] = (calls[index][0], calls[index][1] + function["arguments"])
