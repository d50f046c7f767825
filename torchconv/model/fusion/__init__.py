"""`fuse`: trace a module, give its convolutions their epilogues, and keep them channels-last.

The result of that is a `Region`, a fast path for the module's `forward`. The module and its
children still compute what they did, so whatever was not traced or foreseen is still right.
"""
