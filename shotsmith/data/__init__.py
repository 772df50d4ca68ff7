"""The user's rows, with no model calls."""
