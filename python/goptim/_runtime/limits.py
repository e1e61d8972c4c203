"""Whether the process's limits leave the Go runtime room. Go dies beyond recovery when it cannot map memory."""

import ctypes
import errno
import mmap
import sys
from typing import NamedTuple


class Room(NamedTuple):
    address_space: int
    data: int  # the part of it that is writable


TO_START = Room(address_space=2 << 30, data=160 << 20)
TO_RUN = Room(address_space=160 << 20, data=64 << 20)

if sys.platform == "win32":

    def shortage(room: Room) -> str | None:
        """Windows has no such limits."""
        return None

else:
    # Not the `resource` module: torch does not import it, so a program may have a resource.py of its own.
    _getrlimit = ctypes.PyDLL(None).getrlimit
    _RLIMIT_DATA, _RLIMIT_AS = 2, 9 if sys.platform == "linux" else 5
    _UNLIMITED = 2**63 - 1  # or more
    _address_space, _data = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 2)()  # the soft limit, and the hard one

    def shortage(room: Room) -> str | None:
        """What is missing, if anything is."""
        _getrlimit(_RLIMIT_AS, _address_space)
        if _address_space[0] < _UNLIMITED and not _can_map(room.address_space, 0):
            return _needs(room.address_space, "address space (not memory): raise `ulimit -v`")
        _getrlimit(_RLIMIT_DATA, _data)
        if _data[0] < _UNLIMITED and not _can_map(room.data, mmap.PROT_READ | mmap.PROT_WRITE):
            return _needs(room.data, "data segment: raise `ulimit -d`")
        return None

    def _can_map(size: int, protection: int) -> bool:
        try:
            mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=protection).close()
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise  # a signal handler's, such as a TimeoutError
            return False
        return True

    def _needs(size: int, what: str) -> str:
        return f"goptim's Go runtime needs {size >> 20} MiB of free {what}"
