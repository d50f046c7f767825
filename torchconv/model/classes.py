"""Pickles of 0.1 name this function here."""

from torchconv.frontend.classes import instantiate as instantiate
