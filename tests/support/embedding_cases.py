"""A tiny Qwen3 laid out as Qwen3-Embedding is, and texts. embedding_answers/ has their embeddings."""

import json
from pathlib import Path

from safetensors.numpy import load_file, save_file

from nybble.tools.dev.synthetic.decoder import write_checkpoint

ANSWERS = Path(__file__).parent / "embedding_answers" / "answers.json"
END = 317  # which the tokenizer appends
WORDS = "the rain in Spain stays mainly in the plain, and 雨 is rain. "
TEXTS = ["a", WORDS, WORDS * 4, WORDS * 4 + "Or so they say."]  # the last two share two pages
MODES = {"last": "pooling_mode_lasttoken", "mean": "pooling_mode_mean_tokens"}


def write_embedding_model(folder, pooling):
    """It has no head, and its tensors' names have no `model.` before them."""
    write_checkpoint(folder, model_type="qwen3", head_dim=64, hidden_size=64, max_position_embeddings=256)
    tensors = load_file(folder / "model.safetensors")
    body = {name.removeprefix("model."): value for name, value in tensors.items() if name != "lm_head.weight"}
    save_file(body, folder / "model.safetensors", {"format": "pt"})

    tokenizer, end = json.loads((folder / "tokenizer.json").read_text("utf-8")), "<|endoftext|>"
    single = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": end, "type_id": 0}}]
    special = {end: {"id": end, "ids": [END], "tokens": [end]}}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    appending = {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
    steps = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "tokenizer.json": tokenizer | {"post_processor": appending},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": end},
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{name}"}
            for n, (name, path) in enumerate(steps.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 64}
        | {flag: mode == pooling for mode, flag in MODES.items()},
    }
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value), "utf-8")
    return folder
