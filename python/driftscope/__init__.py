"""A differential accuracy debugger for neural networks on edge accelerators.

`driftscope.arm` and `driftscope.qualcomm` turn a recipe into a PT2E quantizer, and need ExecuTorch.
"""

from driftscope._command import DriftscopeError
from driftscope._diff import diff
from driftscope._report import Comparison, Difference, Finding, Fix, Output, Report, TensorRow

__all__ = ["Comparison", "Difference", "DriftscopeError", "Finding", "Fix", "Output", "Report", "TensorRow", "diff"]
