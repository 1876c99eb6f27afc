"""Where code runs: child processes, their protocol, the timer, and this machine."""
