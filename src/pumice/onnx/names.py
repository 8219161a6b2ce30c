"""Strings in a model. Protobuf gives bytes for one that is not UTF-8."""

from pumice.core.errors import ModelError


def text(name: str | bytes) -> str:
    if isinstance(name, bytes):
        raise ModelError(f"the name {name!r} is damaged")
    return name


def prose(remark: str | bytes) -> str:
    """Nothing depends on it, so it may be in any encoding."""
    return remark.decode(errors="replace") if isinstance(remark, bytes) else remark
