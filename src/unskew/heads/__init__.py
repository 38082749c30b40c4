"""Linear heads in closed form. Each has one file here, beside the mathematics that they share."""

from unskew.heads.head import HEADS, Head

__all__ = ["HEADS", "Head"]
