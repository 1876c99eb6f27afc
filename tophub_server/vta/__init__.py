"""VTA: its hardware, what TVM's stack does with a config, and a simulator.

`hardware`, `layer`, `plan`, `rules` and `suggest` are plain arithmetic, fit for the server
process. `isa`, `lowering`, `listing` and `simulator` need NumPy. Nothing here needs TVM.
"""
