"""The `shotsmith` command."""
