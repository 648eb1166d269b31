"""FLOPs and bytes of an op, one module per op family."""
