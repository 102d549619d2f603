import json

from click.testing import CliRunner

from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint


def test_it_times_dd_and_each_load_over_all_the_shards(tmp_path):
    folder = write_checkpoint(tmp_path, shards=2)
    command = ["bench", "weights", str(folder), "--device", "cpu", "--rounds", "1", "--json"]
    report = json.loads(CliRunner().invoke(nybble, command, catch_exceptions=False).stdout)
    assert report["bytes"] == sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    assert [rate > 0 for rate in report["bytes_per_second"].values()] == [True] * 4
