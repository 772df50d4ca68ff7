"""Auto: the best plan of any kind for a budget."""
