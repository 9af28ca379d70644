"""What an app's folder and a container image both need to know of the module that wipes freed memory."""

from zeroize_rewrite._system.linking import LinkedFile

WIPE = "zeroize-wipe.so"
FREE_THREADED_GAP = "a free-threaded Python cannot be made to use malloc, so its objects are freed unwiped"
IN_CPYTHON = frozenset({"Py_Initialize", "_Py_Dealloc"})
_IN_FREE_THREADED_CPYTHON = "_Py_MergeZeroLocalRefcount"


def is_for_python(file: LinkedFile) -> bool:
    return bool(IN_CPYTHON & file.defines or IN_CPYTHON & file.imports)


def is_for_free_threaded_python(file: LinkedFile) -> bool:
    return _IN_FREE_THREADED_CPYTHON in file.defines or _IN_FREE_THREADED_CPYTHON in file.imports
