"""Each template's schedule for a given config, on today's TVM."""
