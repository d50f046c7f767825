"""Keeps each pass's plan, and replays it."""
