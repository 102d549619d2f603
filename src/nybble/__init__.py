"""A torch-free server for 4-bit language models."""

__all__ = [
    "IMAGE_TOKEN",
    "ChatTemplateConfig",
    "GenerationConfig",
    "NybbleError",
    "Pipeline",
    "PytorchEngineConfig",
    "Response",
    "Session",
    "SpeculativeConfig",
    "TurbomindEngineConfig",
    "VisionConfig",
    "__version__",
    "encode_image_base64",
    "load_image",
    "pipeline",
]
__version__ = "0.1.0"

# Every command and every engine process imports this file, so it imports nothing, not even `typing`.
TYPE_CHECKING = False
_MODULES = {
    **dict.fromkeys(("ChatTemplateConfig", "GenerationConfig", "VisionConfig"), "pipeline.configs"),
    **dict.fromkeys(("PytorchEngineConfig", "TurbomindEngineConfig"), "pipeline.engine_config"),
    **dict.fromkeys(("Response", "Session"), "pipeline.responses"),
    **dict.fromkeys(("IMAGE_TOKEN", "encode_image_base64", "load_image"), "images.local"),
    "Pipeline": "pipeline.pipeline",
    "SpeculativeConfig": "pipeline.speculative_config",
    "pipeline": "pipeline.opening",
}


class NybbleError(Exception):
    """A fault that the user can mend. The message names the cause and the remedy, and needs no traceback."""


if TYPE_CHECKING:
    from .server.images.local import IMAGE_TOKEN, encode_image_base64, load_image
    from .server.pipeline.configs import ChatTemplateConfig, GenerationConfig, VisionConfig
    from .server.pipeline.engine_config import PytorchEngineConfig, TurbomindEngineConfig
    from .server.pipeline.opening import pipeline
    from .server.pipeline.pipeline import Pipeline
    from .server.pipeline.responses import Response, Session
    from .server.pipeline.speculative_config import SpeculativeConfig
else:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f".server.{_MODULES[name]}", __name__), name)

    def __dir__():
        return __all__
