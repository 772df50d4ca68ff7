"""The methods that the benchmark measures our optimizers against."""
