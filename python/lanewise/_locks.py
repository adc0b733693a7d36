"""Locks that survive fork(), which leaves their holders behind in the parent."""

import os
import threading
import weakref
from typing import Any

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()


def lock() -> threading.Lock:
    """A child finds it open, so what it guards must be usable at every step of a change."""
    made = threading.Lock()
    _locks.add(made)
    return made


def _open_all() -> None:
    for held in _locks:
        held._at_fork_reinit()  # release() would miss a waiter that had just been woken


os.register_at_fork(after_in_child=_open_all)
