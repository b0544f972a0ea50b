"""HOI4D: egocentric RGB-D videos of hands using objects of 16 categories."""

from .converter import HOI4D

__all__ = ["HOI4D"]
