"""Where code runs: child processes, their protocol, the timer, devices, and this machine."""
