"""Release and view writers."""
