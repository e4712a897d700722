"""The CPU back end: Numba kernels, recorded once in a table that worker threads replay."""
