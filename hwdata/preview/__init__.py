"""Pictures of what the dataset gives, with its labels drawn on."""

from hwdata.preview.output import write_preview

__all__ = ["write_preview"]
