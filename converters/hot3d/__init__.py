"""HOT3D: hands and rigid objects in motion capture, seen from Aria glasses and Quest 3 headsets."""

from .converter import HOT3D

__all__ = ["HOT3D"]
