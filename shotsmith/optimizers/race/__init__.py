"""Race: a thin optimizer beside its pure search."""
