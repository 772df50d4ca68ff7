"""The built-in model, the text encoder and fine-tuning: the only folder that imports torch."""
