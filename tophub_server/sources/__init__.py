"""The sources of schedules beyond the rules: packages on a server, a lock, and own trials."""
