"""Locks between processes and between nodes. A holder that is killed never blocks the others."""

import _thread
import errno
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from clbench.files import unwritable

_LEASE_SECONDS = 60.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Lock:
    """`flock`; or, on file systems without it, a lease that ends when it is no longer renewed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)

    def acquire(self, *, blocking: bool = True) -> bool:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=blocking)
        except filelock.Timeout:
            return False
        except OSError as error:
            if error.errno not in _NO_FLOCK or isinstance(self._lock, filelock.SoftFileLease):
                raise unwritable(self.path.parent, error) from None
            self._lock = filelock.SoftFileLease(
                f"{self.path}.lease", lease_duration=_LEASE_SECONDS, on_compromise=self._stop
            )
            return self.acquire(blocking=blocking)
        return True

    def release(self) -> None:
        self._lock.release()

    def _stop(self, reason: object) -> None:
        """A holder that was suspended for longer than the lease must not write beside the next."""
        print(f"This process no longer holds the lock on {self.path.parent}.", file=sys.stderr)
        _thread.interrupt_main()


@contextmanager
def locked(path: Path, waiting: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Hold the lock file `path`. If another process has it, call `waiting`, and wait."""
    lock = Lock(path)
    if not lock.acquire(blocking=False):
        waiting()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
