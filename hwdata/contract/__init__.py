"""The format itself: registry, metainfo, small files and errors."""
