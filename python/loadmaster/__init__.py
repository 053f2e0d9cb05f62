"""Plans machine-learning work onto hardware before anyone pays for a GPU hour.

Only the names exported here are public. Deeper modules are private and may change.
"""

import lazy_loader

# `__init__.pyi` lists the names. Each is imported when first used, so a program pays only for the planners it calls.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
