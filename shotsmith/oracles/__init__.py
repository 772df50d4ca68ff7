"""Is this program right on this item with these demos? The oracle, and the cache, budget and gate behind it."""
