"""One module a log format: bytes to records and back."""
