"""CPU kernels, compiled by numba when they are first used. Each does in one sweep what torch does in several."""
