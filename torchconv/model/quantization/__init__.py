"""`quantized.convert`: `fuse`, with each graph's convolutions and max pools able to run in 8 bits.

All that is calibrated, decided and saved belongs to a layer, in its `Weights`. The graphs depend on
none of it: a step looks at the layers that read its result, and gives them 8 bits if all take them.
So a decision can change, during timing or by `load_state_dict`, without tracing again.
`capturing` puts the same steps in the captured graphs of modules that could not be traced.
"""
