"""Loads this folder as a package of its own, without its parents, and serves requests."""

import importlib
import sys
import types

package = types.ModuleType("tophub_legacy_child")
# Python put this folder first on the path, where its modules would shadow the user's.
package.__path__ = [sys.path.pop(0)]
sys.modules[package.__name__] = package
importlib.import_module(f"{package.__name__}.server").serve()
