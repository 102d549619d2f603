"""Writes answers.json with sentence-transformers. Run it from tests/, with that and nybble installed:

python -m support.embedding_answers.generate
"""

import json
import tempfile
from pathlib import Path

import sentence_transformers

from support.embedding_cases import ANSWERS, MODES, TEXTS, write_embedding_model

answers = {"made_by": f"sentence-transformers {sentence_transformers.__version__}, in float32"}
for pooling in MODES:
    with tempfile.TemporaryDirectory() as folder:
        model = sentence_transformers.SentenceTransformer(str(write_embedding_model(Path(folder), pooling)))
        model.float()
        answers[pooling] = [model.encode(text).astype(float).round(6).tolist() for text in TEXTS]
ANSWERS.write_text(json.dumps(answers) + "\n")
