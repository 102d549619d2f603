"""From a picture in a message to the views that the encoder takes. Only a vision model imports this.

    source ──▶ file ──▶ header ──▶ layout ──▶ prompt, which must fit ──▶ pixels ──▶ tiles
        sources.py    reading.py   tiling.py        prompt.py          reading.py   layout.py

A tile that has its place in a prompt is a view. `intake.py` runs those steps off the event loop, within
its bounds. `local.py` has the further kinds of source that `pipeline` takes.
"""
