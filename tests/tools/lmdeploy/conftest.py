import shlex

import huggingface_hub
import pytest
from click.testing import CliRunner

from nybble.tools.cli import nybble


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A command as it is typed after `nybble`, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0, typed=None):
        result = CliRunner().invoke(nybble, shlex.split(line), input=typed, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands in for the hub, with a model or a data set's files under each id."""
    root = tmp_path / "hub"
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: str(root / name))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file, **_: str(root / name / file))
    return root
