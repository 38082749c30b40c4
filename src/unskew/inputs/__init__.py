"""What a model takes. Each kind has one file or folder here, and nothing else knows their names."""

from unskew.inputs.input import INPUTS, Input
from unskew.inputs.spec import InputSpec

__all__ = ["INPUTS", "Input", "InputSpec"]
