"""Kernels: functions of a chunk number and integer arguments, which workers call from a table."""
