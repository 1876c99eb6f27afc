"""Hides PyTorch from a script that uses TVM alone, each of whose processes would import it."""

raise ModuleNotFoundError("No module named 'torch'", name="torch")
