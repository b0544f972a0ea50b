"""Packet tables, decoding and encoding. The only package that touches the codec libraries."""
