"""Is this program right on this item with these demos? The evaluator, and the cache, budget and meter behind it."""
