"""Porting: schedule a function of today's TVM from the AutoTVM config of its convolution."""
