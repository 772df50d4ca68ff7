"""Data sets, their scoring rules and the cost-bounded benchmark runner."""
