"""One view, the catalog of many, and the caches."""
