"""From a user's call to passes: checks, autocast, gradients and operators."""
