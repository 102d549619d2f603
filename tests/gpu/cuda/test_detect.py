import pytest

from nybble.gpu.cuda import detect
from nybble.gpu.cuda.detect import why_no_gpu


@pytest.fixture(autouse=True)
def no_working_driver(monkeypatch):
    monkeypatch.setattr(detect, "_driver_starts", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def plug_in(root, slot, vendor="0x10de", kind="0x030200", driver=None):
    device = root / "sys/bus/pci/devices" / slot
    device.mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")
    if driver:
        (device / "driver").symlink_to(f"../../drivers/{driver}")


def test_other_hardware_is_not_a_card(tmp_path):
    assert "no NVIDIA GPU" in why_no_gpu(tmp_path)
    plug_in(tmp_path, "graphics", vendor="0x1002")
    plug_in(tmp_path, "bridge", kind="0x060400")
    assert "no NVIDIA GPU" in why_no_gpu(tmp_path)


@pytest.mark.parametrize("driver", [None, "nouveau"])
def test_a_card_without_its_driver_is_still_a_card(tmp_path, driver):
    plug_in(tmp_path, "card", driver=driver)
    assert why_no_gpu(tmp_path) is None


def test_a_container_has_the_hosts_card_only_with_its_device_file(tmp_path):
    plug_in(tmp_path, "card", driver="nvidia")
    assert "--gpus all" in why_no_gpu(tmp_path)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia3").touch()
    assert why_no_gpu(tmp_path) is None


@pytest.mark.parametrize("visible", ["", "-1"])
def test_cards_can_be_hidden_on_purpose(tmp_path, monkeypatch, visible):
    plug_in(tmp_path, "card")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert "CUDA_VISIBLE_DEVICES" in why_no_gpu(tmp_path)


def test_a_display_is_a_lit_output_of_that_card_or_windows(tmp_path):
    for slot, state in (("0000:0a:00.0", "enabled"), ("0000:0b:00.0", "disabled")):
        (output := tmp_path / "sys/bus/pci/devices" / slot / "drm/card1/card1-DP-1").mkdir(parents=True)
        (output / "enabled").write_text(f"{state}\n")
    assert [detect.has_display(f"0000:0{bus}:00.0", tmp_path) for bus in "ABC"] == [True, False, False]
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/dxg").touch()
    assert detect.has_display("0000:0C:00.0", tmp_path)
