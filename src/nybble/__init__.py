"""A torch-free server for 4-bit language models."""

__all__ = ["NybbleError", "__version__"]
__version__ = "0.1.0"


class NybbleError(Exception):
    """A fault that the user can mend. The message names the cause and the remedy, and needs no traceback."""
