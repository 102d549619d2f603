"""From an image in a message to the tiles that the encoder takes. Only a vision model imports this.

    source ──▶ file ──▶ header ──▶ layout ──▶ prompt, which must fit ──▶ pixels ──▶ tiles
        sources.py    reading.py   tiling.py        prompt.py          reading.py   layout.py

`loader.py` runs those steps off the event loop, within its bounds.
`local.py` has the further kinds of source that `pipeline` takes.
"""
