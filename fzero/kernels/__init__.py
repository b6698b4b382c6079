"""Triton kernels, each beside its torch reference.

A wheel holds them here. A checkout holds them in the top-level `kernels/` folder, which has no `__init__.py`
because that would shadow Hugging Face's `kernels` package.
"""

from pathlib import Path

_checkout = Path(__file__).parents[2]
if (_checkout / "pyproject.toml").exists():
    __path__.append(str(_checkout / "kernels"))
