"""What a component's entry says of its origin (§2.5) and of its validity (§5.1.1)."""


def provenance(kind: str, method: str) -> dict[str, str]:
    """`kind` is `source`, `format_conversion` or `derived`."""
    return {"kind": kind, "method": method}


def valid_policy(rule: str, source: str = "there is no QA", scope: str = "each frame") -> dict[str, str]:
    """When a label is valid, where that rule comes from, and how much one verdict covers."""
    return {"rule": rule, "source": source, "scope": scope}
