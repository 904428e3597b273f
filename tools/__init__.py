"""Benchmarks, simulations, the published study and fitting the judge. Not in the wheel."""
