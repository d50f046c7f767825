"""Forward convolutions of int8 and float8 tensors, channels-last."""
