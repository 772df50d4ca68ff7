"""What runs at inference time."""
