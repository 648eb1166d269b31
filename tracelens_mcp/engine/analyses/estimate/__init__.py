"""How long a GEMM, attention or convolution should take on a GPU, from its shapes alone."""

from tracelens_mcp.engine.analyses.estimate.problem import Problem
from tracelens_mcp.engine.analyses.estimate.summary import estimate
from tracelens_mcp.engine.analyses.estimate.tiling import Product, Tiling, misaligned
from tracelens_mcp.engine.analyses.estimate.timing import Prediction, predict, prediction

__all__ = ["Prediction", "Problem", "Product", "Tiling", "estimate", "misaligned", "predict", "prediction"]
