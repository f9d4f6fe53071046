"""The actors of a private Ray's last call, which wait a little for the next.

New ones take seconds to start and to compile their kernels. Only actors that have run nothing but our own kernels are
kept, since a process never imports a user's module a second time.
"""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edcap_dist.runtime.cluster.pool import ActorPool

# They hold their cores meanwhile, for which the user's own Ray tasks would wait.
_KEPT_SECONDS = 10.0
_lock = threading.RLock()
_kept: list[tuple["ActorPool", threading.Timer]] = []


def keep(pool: "ActorPool") -> None:
    with _lock:
        dismiss()
        timer = threading.Timer(_KEPT_SECONDS, dismiss)
        timer.daemon = True
        _kept.append((pool, timer))
        timer.start()


def take(wanted: bool) -> "ActorPool | None":
    """The pool that was kept. One that is not wanted is closed, to make room."""
    with _lock:
        if not _kept:
            return None
        pool, timer = _kept.pop()
        timer.cancel()
        if not wanted:
            pool.close()
        return pool if wanted else None


def dismiss() -> None:
    take(wanted=False)
