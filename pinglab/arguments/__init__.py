"""Validation of users' arguments: function signatures, arrays and immutable descriptions."""

from pinglab.arguments.decorator import check_argument, check_arguments

__all__ = ["check_argument", "check_arguments"]
