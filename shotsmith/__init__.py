"""Find the few-shot examples that make a DSPy program most accurate, for the fewest calls, within a budget."""

import lazy_loader

__version__ = "0.2.0"

# The names in __init__.pyi load on first use, so that `shotsmith --help` does not wait for DSPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
