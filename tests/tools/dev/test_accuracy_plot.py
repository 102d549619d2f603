from pathlib import Path

from nybble.tools.dev.accuracy_plot import read_table

PAGE = Path(__file__).parents[3] / "docs" / "quantize.md"


def test_the_pages_table_can_be_plotted():
    models = read_table(PAGE.read_text("utf-8"))
    assert ("llama.cpp Q4_K_M with imatrix", 1056, 0.036) in models["1.7B"]
    assert all(0 < row.kl < 1 < row.megabytes for rows in models.values() for row in rows)
