"""One metered request: the cache, the budgets, the retries and the sender. Nothing here knows of metrics or demos."""
