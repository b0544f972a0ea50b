"""A synthetic scene of two hands and a box, for trying hwdata without a download."""

from hwdata.demo.release import write_demo
from hwdata.demo.renderer import Frame, render_frames

__all__ = ["Frame", "render_frames", "write_demo"]
