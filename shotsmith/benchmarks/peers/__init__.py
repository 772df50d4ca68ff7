"""DSPy's own optimizers, set up for a number of calls and counted at our meter."""
