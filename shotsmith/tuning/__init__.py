"""Fine-tuning on a mined pool, and the bi-level loop."""
