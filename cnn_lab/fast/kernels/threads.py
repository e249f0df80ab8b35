"""Run a compiled function on torch's own OpenMP threads, so that no second pool competes."""

import ctypes
import os
from typing import Any

from cnn_lab.system.hardware import openmp

# Intel's runtime, which torch ships on Windows, passes two thread numbers before the argument.
PARAMETERS = "ptr, ptr, ptr noalias %call" if os.name == "nt" else "ptr noalias %call"


class _Location(ctypes.Structure):
    """The `ident_t` of kmp.h: four words, and where in the source a parallel region is."""

    _fields_ = (("words", ctypes.c_int32 * 4), ("source", ctypes.c_char_p))


_HERE = ctypes.byref(_Location((0, 2, 0, 0), b";cnn_lab;kernel;0;0;;"))  # 2 is KMP_IDENT_KMPC


def run_on_threads(function: ctypes.c_void_p, argument: Any, threads: int) -> None:
    """Have each of up to `threads` threads call `function`, which takes `PARAMETERS`."""
    library = openmp()
    if os.name == "nt":
        library.__kmpc_push_num_threads(_HERE, library.__kmpc_global_thread_num(_HERE), threads)
        library.__kmpc_fork_call(_HERE, 1, function, argument)
    else:
        library.GOMP_parallel(function, argument, threads, 0)
