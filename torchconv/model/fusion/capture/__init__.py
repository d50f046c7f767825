"""Captures a module's call as a graph, which then runs in its place behind guards.

The module's Python runs once on stand-ins for the call's tensors. Whatever it learns from a size
becomes a check in the graph. The graph changes nothing that was there before it ran, so when a
check fails, or anything else does, the Python can still make the whole call.

entry                 which graph serves a call, and when to capture another
calls                 a call's arguments and result, without their tensors
dry_run               the run on stand-ins, and putting back what it changed
recording, sizes      the graph of what the Python does to tensors and to their sizes
watching              all else that the Python does, which a graph would leave out
strides               how the model's own tensors would have lain in memory
premises              whether all that the Python read is still as it was
program               the order of the rewrites, which read a graph with `nodes`
aliasing              frees the graph of in-place operations and of layouts, where that can't show
readings              remembers the numbers that come of constant tensors
shapes, simplifying   remove what would keep two operations from being fused
vocabulary, chains    fuse what lies between the convolutions
trimming              leaves out the taps that meet only padding
code                  the function that a graph becomes
steps, recurrent      what that function calls
"""
