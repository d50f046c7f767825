"""Picks one of the backends' plans for a problem."""

from torchconv.tuning.choose import choose, choose_again, reconsider
from torchconv.tuning.survey import Choice

__all__ = ["Choice", "choose", "choose_again", "reconsider"]
