"""Converters from downloads to releases: one module a source, found by the entry-point group `hwdata.converters`."""

from .toolkit.runner import ConversionError, Summary, convert, load_converter

__all__ = ["ConversionError", "Summary", "convert", "load_converter"]
