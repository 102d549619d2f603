"""The neutral request, and the stream of events that answers it. Nothing here knows a wire format.

    GenerationRequest ──▶ PreparedRequest ──▶ engine ──▶ OutputStream ──▶ Part, Part, ...
        request.py          prepare.py                    stream.py       answer.py, parts.py

`llm.py` joins the steps, and is the place to start reading.
"""
