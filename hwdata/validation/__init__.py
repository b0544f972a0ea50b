"""The contract's rules."""
