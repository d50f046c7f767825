"""Captures a module's call as a graph, which then runs in its place behind guards.

The module's Python runs once on stand-ins for the call's tensors. Whatever it learns from a size
becomes a check in the graph. The graph changes nothing that was there before it ran, so when a
check fails, or anything else does, the Python can still make the whole call.

entry                 which graph serves a call, and when to capture another
calls                 a call's arguments and result, without their tensors
recording, sizes      the graph of what the Python does to tensors and to their sizes
watching              all else that the Python does, which a graph would leave out
aliasing              frees the graph of in-place operations and of layouts, where that can't show
shapes, simplifying   remove what would keep two operations from being fused
vocabulary, chains    fuse what lies between the convolutions
statistics            has a convolution take the statistics for the norm after it
program               the order of the rewrites, the guards, and the code that runs
"""
