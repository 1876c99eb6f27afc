"""The converters, a file for each family of operators. Importing this declares them all.

An operator that has none is built from its body in the standard, if it has one.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
