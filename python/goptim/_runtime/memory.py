"""Questions about the memory behind a tensor."""

import ctypes
import errno
import os
import sys

from torch import Tensor

from .tensors import outgrows_storage
from .torch_private import has_storage


def is_read_only(tensor: Tensor) -> bool:
    """Whether a CPU tensor starts in memory that cannot be written, as that of a file mapped for reading."""
    if sys.platform == "win32" or not tensor.is_cpu or not tensor.numel() or outgrows_storage(tensor):
        return False
    storage = tensor.untyped_storage()
    if storage.resizable() or storage.is_shared() or not tensor.data_ptr():
        return False  # torch's own memory
    # A system call reports a bad address that would crash the process. This one writes a byte over itself.
    byte = (ctypes.c_char * 1).from_address(tensor.data_ptr())
    reader, writer = os.pipe()
    try:
        os.write(writer, byte)
        os.readv(reader, [byte])
    except OSError as error:
        return error.errno == errno.EFAULT
    finally:
        os.close(reader)
        os.close(writer)
    return False


def holds(tensor: object, address: int) -> bool:
    """Whether it is a CPU tensor whose storage covers the address."""
    if not isinstance(tensor, Tensor) or not tensor.is_cpu or not has_storage(tensor):
        return False
    storage = tensor.untyped_storage()
    return 0 <= address - storage.data_ptr() < storage.nbytes()
