"""A torch-free server for 4-bit language models."""

__all__ = [
    "ChatTemplateConfig",
    "GenerationConfig",
    "NybbleError",
    "Pipeline",
    "PytorchEngineConfig",
    "Response",
    "Session",
    "TurbomindEngineConfig",
    "__version__",
    "pipeline",
]
__version__ = "0.1.0"

# Every command and every engine process imports this file, so it imports nothing, not even `typing`.
TYPE_CHECKING = False
_MODULES = {
    "ChatTemplateConfig": "configs",
    "GenerationConfig": "configs",
    "Pipeline": "pipeline",
    "PytorchEngineConfig": "engine_config",
    "Response": "responses",
    "Session": "responses",
    "TurbomindEngineConfig": "engine_config",
    "pipeline": "opening",
}


class NybbleError(Exception):
    """A fault that the user can mend. The message names the cause and the remedy, and needs no traceback."""


if TYPE_CHECKING:
    from .server.pipeline.configs import ChatTemplateConfig, GenerationConfig
    from .server.pipeline.engine_config import PytorchEngineConfig, TurbomindEngineConfig
    from .server.pipeline.opening import pipeline
    from .server.pipeline.pipeline import Pipeline
    from .server.pipeline.responses import Response, Session
else:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f".server.pipeline.{_MODULES[name]}", __name__), name)

    def __dir__():
        return __all__
