"""Fitting the learned judge to its model-written examples."""
