"""The encoder that turns a view of a picture into embeddings. Text-only models import none of it."""
