"""Writes answers.json: what other people's code makes of support/vision_cases.py, in float32.

    PYTHONPATH=tests python tests/support/vision_answers/generate.py INTERNVL COOKBOOK

It needs torch, einops and transformers 4.46.3, which runs Idefics3, and checkouts of
- OpenGVLab/InternVL at 2410d1db, for InternVL2;
- OpenBMB/MiniCPM-CookBook at f93206aa, which holds the model code of MiniCPM-Llama3-V-2_5.

With no arguments it writes only Qwen3.5's answers, which need transformers 5.27.
"""

import json
import logging
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionConfig

from support.vision_cases import ANSWERS, CASES, PLACEHOLDER

UNUSED = ("peft", "timm", "timm.models", "timm.models.layers", "torchvision", "deepspeed")


def loaded(model, folder):
    model.load_state_dict(load_file(folder / "model.safetensors"), strict=True)
    return model.float().eval()


def normalised(tiles, mean, deviation):
    return [torch.tensor((tile / 255 - mean) / deviation).float().permute(2, 0, 1) for tile in tiles]


def internvl(folder, ids, bounds, tiles):
    from internvl.model.internvl_chat import InternVLChatConfig, InternVLChatModel

    model = loaded(InternVLChatModel(InternVLChatConfig.from_pretrained(folder)), folder)
    model.img_context_token_id = PLACEHOLDER
    pixels = torch.stack(normalised(tiles, np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])))
    return model(pixels, ids, image_flags=torch.ones(len(tiles), 1), use_cache=False).logits


def minicpmv(folder, ids, bounds, tiles):
    with mock.patch("logging.FileHandler", lambda **_: logging.NullHandler()):
        from minicpmv.modeling_minicpmv import MiniCPMV

    settings = json.loads((folder / "config.json").read_text())
    settings["vision_config"] = Idefics2VisionConfig(**settings["vision_config"])
    model = loaded(MiniCPMV(transformers.LlamaConfig(**settings)), folder)
    strips = [
        torch.nn.functional.unfold(tile, 14, stride=14).reshape(3, 14, 14, -1).transpose(2, 3).flatten(2)
        for tile in normalised(tiles, 0.5, 0.5)
    ]
    data = {
        "input_ids": ids,
        "position_ids": torch.arange(ids.shape[1])[None],
        "pixel_values": [strips],
        "tgt_sizes": [torch.tensor([tile.shape[:2] for tile in tiles]) // 14],
        "image_bound": [torch.tensor(bounds)],
    }
    return model(data).logits


def idefics3(folder, ids, bounds, tiles):
    config = transformers.Idefics3Config.from_pretrained(folder)
    assert config.image_token_id == PLACEHOLDER
    model = loaded(transformers.Idefics3ForConditionalGeneration(config), folder)
    return model(ids, pixel_values=torch.stack(normalised(tiles, 0.5, 0.5))[None], use_cache=False).logits


def qwen3_5(folder, ids, bounds, tiles):
    model = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    model.config.image_token_id = PLACEHOLDER
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    pixels = processor(tiles, do_resize=False, input_data_format="channels_last", return_tensors="pt")
    return model(ids, **pixels, mm_token_type_ids=(ids == PLACEHOLDER).int(), use_cache=False).logits


def find_the_code(internvl_checkout, cookbook):
    """The cookbook lacks the class of the config, which is Llama's with a section for the tower."""
    sys.path.append(f"{internvl_checkout}/internvl_chat")
    package = sys.modules["minicpmv"] = types.ModuleType("minicpmv")
    package.__path__ = [f"{cookbook}/ft_language_replace_file/finetune/replace_file"]
    sys.modules["minicpmv.configuration_minicpm"] = mock.Mock(MiniCPMVConfig=transformers.LlamaConfig)
    sys.modules.update({name: mock.Mock(__spec__=mock.Mock()) for name in UNUSED})
    torch.nn.functional.List = list  # the resampler takes this name from an older torch


@torch.no_grad()
def answer(case):
    with tempfile.TemporaryDirectory() as scratch:
        ids, bounds = case.prompt(folder := case.write(Path(scratch)))
        run = {"internvl_chat": internvl, "minicpmv": minicpmv, "idefics3": idefics3, "qwen3_5": qwen3_5}[
            case.family
        ]
        logprobs = run(folder, torch.tensor([ids]), bounds, case.tiles())[0].log_softmax(-1)
    return [round(logprobs[position, token].item(), 4) for position, token in enumerate(ids[1:])]


if __name__ == "__main__":
    if older := bool(sys.argv[1:]):
        find_the_code(*sys.argv[1:])
    answers = {name: answer(case) for name, case in CASES.items() if (case.family != "qwen3_5") == older}
    lines = (f'"{name}": {each}' for name, each in (json.loads(ANSWERS.read_text()) | answers).items())
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
