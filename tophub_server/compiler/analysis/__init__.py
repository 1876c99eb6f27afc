"""The one reading of a function, from which rules, ports and descriptions start."""
