"""Large dense layers as matrix products of scaled float16 values.

Both factors are copied once, and scaled by powers of two, transformed or split on the way. The
scales are a guess at the data, so each tile of the result is judged, and one that float16's range
or a transform has harmed is computed again directly. Nothing is read on the host.

rows, winograd       where the copies' values lie, and the transform's matrices
scales, pack         the powers of two, and the copies
multiply, finish     the products, and the way back from Winograd's
repair               the direct computation
sweeping             puts those together as a forward pass or an input gradient
grad_weight          the same for a weight gradient
"""
