"""How anything that prints writes quantities and tables."""
