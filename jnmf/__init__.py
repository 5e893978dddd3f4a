"""Non-negative matrix factorization on JAX."""

import lazy_loader

# Names load on first use, from `__init__.pyi`, so that `jnmf --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
