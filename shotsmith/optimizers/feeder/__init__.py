"""FEEDER: a thin optimizer beside its two pure searches, sufficiency and necessity."""
