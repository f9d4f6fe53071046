"""What a model file may do only with the user's leave."""

from pathlib import Path

from edcap_dist.core.errors import InputError

UNCHECKED = "has {}, whose indices are not checked"


def require_trust(path: Path, trust: bool, reason: str) -> None:
    if not trust:
        raise InputError(
            f"{path} {reason}, so loading it can run any code."
            " If you trust its source, pass --trust (trust=True)."
        )
