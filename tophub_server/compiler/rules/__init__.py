"""Rules, which schedule a function with no tuning. Each gives the spaces that fit a kernel."""
