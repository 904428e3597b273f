"""Carrying out a plan, on one device or several, and using what a run stored."""
