"""Import `start_model` from engine/executor.py."""

from ..executor import start_model as start_model
