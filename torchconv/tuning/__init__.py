"""Picks one of the backends' plans for a problem."""

from torchconv.tuning.any_size import layer_of
from torchconv.tuning.choosing import choose, choose_again
from torchconv.tuning.interim import Answer, Brief, finish, finishes, reconsider, start, waiting
from torchconv.tuning.survey import Choice

__all__ = [
    "Answer",
    "Brief",
    "Choice",
    "choose",
    "choose_again",
    "finish",
    "finishes",
    "layer_of",
    "reconsider",
    "start",
    "waiting",
]
