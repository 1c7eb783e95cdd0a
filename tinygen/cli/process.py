"""Settings of the whole process, which a command may change but a library may not."""

import atexit
import ctypes
import gc
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def calm_the_collector() -> None:
    """Importing torch makes half a million objects that live for ever. Searching them for garbage
    again and again, and once more at exit, would take a third of a short command's time."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def reuse_freed_memory() -> None:
    """glibc hands each large tensor back to the system, which wipes it before the next step can
    have it again. With GPT-2's vocabulary, that is up to half of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
