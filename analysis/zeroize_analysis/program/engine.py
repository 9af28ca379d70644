"""Imports angr safely, loads a file into it, and translates its errors. All use of angr goes through here."""

import importlib
import io
import logging
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from zeroize_analysis.elf.image import Image


class EngineError(Exception):
    """angr could not load the file, or failed on its code. The message is the kind of its error."""


@contextmanager
def angr_project(image: Image, loading: Mapping[str, object], **options: object) -> Iterator[Any]:
    """Import nothing of angr's before this has been entered."""
    muted = logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # angr warns about every instruction that it cannot lift
    try:
        _import_pyvex()
        import angr
        from angr.project import CACHE_CONFIG_KEYS

        yield angr.Project(
            io.BytesIO(image.data),
            main_opts=dict(loading),
            auto_load_libs=False,
            cache_limits=dict.fromkeys(CACHE_CONFIG_KEYS),  # or angr keeps its graph in a database in $TMPDIR
            **options,
        )
    except MemoryError:
        raise
    except Exception as error:  # angr raises many kinds on code that it does not understand
        raise EngineError(type(error).__name__) from error
    finally:
        logging.disable(muted)


def _import_pyvex() -> None:
    """On import, pyvex unpickles a file with a known name in $TMPDIR, where any user could have put one."""
    if "pyvex" in sys.modules:
        return
    with tempfile.TemporaryDirectory(prefix="zeroize-") as private:
        shared, tempfile.tempdir = tempfile.tempdir, private
        try:
            importlib.import_module("pyvex")
        finally:
            tempfile.tempdir = shared
