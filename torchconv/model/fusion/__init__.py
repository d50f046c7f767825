"""`fuse`: trace a module, give its convolutions their epilogues, and keep them channels-last.

The result of that is a `Region`, a fast path for the module's `forward`. The module and its
children still compute what they did, so whatever was not traced or foreseen is still right.

fuse, copying                 the copy, with hooks and closures that work on it
building                      the order of all that follows
tracing, interception         the graphs; `hazards` refuses Python that a graph would get wrong
history                       undoing what a trace or a calibration leaves in the model
effects, references           what the Python that is left can change, and so must not be folded
operations, padding           what is known of a graph's functions
folding, constants, affine    the folds into weights
rehearsing, matching          those in modules that only a capture can follow
prologues, epilogues          what goes into a convolution from before it and after it
layouts                       where the original's layout has to come back
steps                         what a graph calls as it runs
region, guards, sources       running a graph for as long as what it took as fixed stays so
holders, derived, rebuilding  the original's weights and keys, outside the graphs
capture                       the graph of a real call, which fuses what lies between convolutions
replaying                     CUDA graphs of those
"""
