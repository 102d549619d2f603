"""The encoder that turns a tile of an image into embeddings. Text-only models import none of it."""
