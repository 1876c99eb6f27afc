"""Use cases. This layer owns the transactions."""
