"""Shows whether a model got faster, and notices when a commit makes it slower."""

import lazy_loader

import fusions  # noqa: F401  (turns onnxruntime's telemetry off)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
