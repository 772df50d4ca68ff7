"""The algorithms: pure functions over integer ids, a batch `check` callable and a numpy Generator."""
