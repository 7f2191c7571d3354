"""A JAX/Flax laboratory for residual networks."""

import lazy_loader

__version__ = "0.7.0"

# Each name in __init__.pyi is imported on first use, so `--help` and config errors need no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
