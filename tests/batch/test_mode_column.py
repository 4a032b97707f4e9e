"""A column named `mode` is data, as it was before there was such a setting, unless it names one of the modes."""

from tests.batch.support import batch, by_row
from tests.support import DATA


def test_only_a_cell_that_names_a_mode_sets_it(tmp_path):
    rows, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    modes = ["hard", "1", "diffusion", "autoregressive"]
    rows.write_text("prompt,mode\n" + "".join(f"hello there,{mode}\n" for mode in modes))
    for _ in ("run", "resume"):
        assert batch(rows, output, "--model", DATA / "nemotron", "--max-tokens", "8", "--max-model-len", "64") == 0
    lines = by_row(output)
    assert [line["mode"] for line in lines] == modes
    assert lines[0]["text"] == lines[1]["text"] == lines[2]["text"] != lines[3]["text"]
