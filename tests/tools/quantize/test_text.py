"""Calibration files as people save them, and the named sets through the real client on a small local hub."""

import gzip
import hashlib
import json
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from nybble import NybbleError
from nybble.server.text.tokenizer.tokenizer import Tokenizer
from nybble.tools.quantize import corpus
from nybble.tools.quantize.windows import Sizes, from_text, trimmed

LINES = ["Café one.", "  二 two\u2028half", "three"]
CLEAN = "".join(f"{line}\n" for line in LINES)
RECORDS = [{"id": 1, "text": line} for line in LINES]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer(Path(model), vocab_size=320, stop_ids=())


def read(path, data, template=None):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return "".join(corpus.read_corpus(path, template))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n\n \t\n"])
def test_files_read_like_clean_ones(encoding, ending, tmp_path):
    files = {
        "a.txt": CLEAN,
        "a.JSONL": JSONL,
        "lines.json": JSONL,
        "a.json": json.dumps(RECORDS, indent=1),
        "strings.json": json.dumps(["", *LINES, None]),
        "wrapped.json": json.dumps({"data": [{"Text ": line} for line in LINES]}),
    }
    for name, content in files.items():
        assert read(tmp_path / name, f"\n{content}".replace("\n", ending).encode(encoding)) == CLEAN, name


@pytest.mark.parametrize(
    "record",
    [
        TURNS,
        {"messages": TURNS},
        {"id": 3, "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]},
        {"messages": [{"Role": "User", "Content": [{"type": "text", "text": "Hi"}]}, TURNS[1]]},
        {"instruction": "Hi", "input": "", "output": "Yes?"},
        {"prompt": "Hi", "completion": "Yes?"},
    ],
)
def test_chats_go_through_the_template(record, tokenizer, tmp_path):
    wanted = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes?<|im_end|>\n"
    assert read(tmp_path / "a.jsonl", json.dumps(record), tokenizer.template) == wanted
    assert read(tmp_path / "a.json", json.dumps([record, record], indent=1), tokenizer.template) == 2 * wanted
    assert read(tmp_path / "a.jsonl", json.dumps(record)) == "Hi\nYes?\n"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "café au lait".encode("latin-1"), "save it as UTF-8"),
        ("a.txt", b"PK\3\4\0\0", "is not text"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.jsonl", JSONL + '\n{"text": "cut', "line 5, is not JSON"),
        ("a.json", '[\n"a",\n"b" "c"]', "line 3, is not JSON"),
        ("a.jsonl", JSONL + '{"body": "a"}', r"line 4: expected .* found \['body'\]"),
        ("a.json", "[1, 2]", "record 1: expected text"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.txt.gz", gzip.compress(CLEAN.encode())[:-9], "cannot read"),
        ("a.parquet", CLEAN, "cannot read"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named_with_the_place(name, data, message, tmp_path):
    with pytest.raises(NybbleError, match=f"{name}.*{message}|cannot read .*{name}"):
        read(tmp_path / name, data)


@pytest.mark.parametrize("ending", ["\n", " ", ""])
@pytest.mark.parametrize("records", [600, 7_000, 250_000])
def test_windows_come_from_all_of_a_sorted_file(records, ending, tokenizer, tmp_path):
    """Each record says where it stands. 250,000 of them are 2 MB."""
    content = "".join(f"#{n:06}{ending}" for n in range(records))
    (tmp_path / "sorted.txt").write_text(content)
    found = from_text(str(tmp_path / "sorted.txt"), tokenizer, Sizes(16, 4, 64))

    def places(windows):
        texts = [b"".join(tokenizer.vocabulary.pieces[token] for token in ids).decode() for ids in windows]
        return [content.index(text) / len(content) for text in texts]  # so each is one run of the file

    held = [4, 9, 14, 19]
    assert places(found.held_out) == pytest.approx(np.divide(held, 20), abs=0.03)
    assert places(found.windows) == pytest.approx(np.delete(np.arange(20), held) / 20, abs=0.03)
    fewer = trimmed(tmp_path, found, Sizes(4, 2, 32))
    assert places(fewer.windows) == pytest.approx([0, 0.25, 0.5, 0.75], abs=0.03)


def test_a_large_file_is_never_in_memory(tokenizer, text, tmp_path):
    (tmp_path / "long.txt").write_text(text.read_text().replace("\n", " ") * 1000)  # 8 MB in one line
    tracemalloc.start()
    try:
        from_text(str(tmp_path / "long.txt"), tokenizer, Sizes(16, 4, 100))
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_text_parts_do_not_run_together(tmp_path):
    parts = [{"type": "text", "text": "one"}, {"type": "image_url"}, {"type": "text", "text": "two"}]
    assert read(tmp_path / "a.jsonl", json.dumps([{"role": "user", "content": parts}])) == "one\ntwo\n"


def test_just_enough_text_is_shared_out_with_no_overlap(tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text("ABCDEFGHIJKL")
    found = from_text(str(tmp_path / "a.txt"), tokenizer, Sizes(2, 1, 4))
    assert [bytes(ids) for ids in (*found.windows.tolist(), *found.held_out.tolist())] == [
        b"ABCD",
        b"EFGH",
        b"IJKL",
    ]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.files.get(self.path.replace("c0" * 20, "main"))
        self.send_response(404 if body is None else 200)
        found = {"X-Repo-Commit": "c0" * 20, "ETag": hashlib.sha1(body or b"").hexdigest()}
        for name, value in {"Content-Length": len(body or b""), **found}.items():
            self.send_header(name, value)
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def test_the_named_sets_come_from_the_hub(tmp_path, monkeypatch):
    table = pyarrow.table({"text": ["", *(f"{line}\n" for line in LINES)]})
    pyarrow.parquet.write_table(table, parquet := pyarrow.BufferOutputStream())
    wikitext = "/datasets/Salesforce/wikitext/resolve/main/wikitext-2-raw-v1/train-00000-of-00001.parquet"
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {
        wikitext: parquet.getvalue().to_pybytes(),
        "/datasets/allenai/c4/resolve/main/en/c4-validation.00000-of-00008.json.gz": gzip.compress(
            JSONL.encode()
        ),
        "/datasets/mit-han-lab/pile-val-backup/resolve/main/val.jsonl.zst": pyarrow.compress(
            JSONL.encode(), "zstd", asbytes=True
        ),
    }
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        for name in ("WikiText-2", "c4", "pileval"):
            assert "".join(corpus.read_corpus(corpus.find_text(name), None)) == CLEAN
        server.files.clear()
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
        with pytest.raises(NybbleError, match=r"cannot download c4 from allenai/c4 .* use the built-in text"):
            corpus.find_text("c4")
    finally:
        server.shutdown()
        server.server_close()
