"""Compile or load every numba kernel, so that no reply pays for it. It needs no llama.cpp."""

import functools
import importlib
import pkgutil

from .. import proposers, smc
from ..smc.jit import compile_declared


@functools.cache
def warm_up() -> None:
    for package in (smc, proposers):
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")
    compile_declared()
