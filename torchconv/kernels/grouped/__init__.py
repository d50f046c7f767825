"""Implicit GEMMs on tensor cores, one for each group of channels or bundle of small groups."""
