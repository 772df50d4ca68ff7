"""DSPy teleprompters, each a thin layer between a search and the evaluator."""
