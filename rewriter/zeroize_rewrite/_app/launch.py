"""How the program is to be started, so that it loads the copies and still behaves as before."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from zeroize_rewrite._batch.allocators import allocators_in
from zeroize_rewrite._batch.settings import Use
from zeroize_rewrite._batch.survey import can_be_replaced
from zeroize_rewrite._reports.app import LibraryCopy
from zeroize_rewrite._reports.text import some
from zeroize_rewrite._system.dependencies import LoadOrder
from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.system_loader import LOADER

# runtime/loader/tls.c has the same figures, and explains them.
_TLS_TUNABLE, _DEFAULT_TLS_TUNING = "glibc.rtld.optional_static_tls", 512
_TLS_ALIGNMENT, _UNTUNED_TLS_RESERVE, _TUNING_DIGITS = 64, 1152, 10
# Under an audit module, the libraries' thread-local storage must fit in a reserve. The least that we add to it leaves
# room for jemalloc's 2.6 KB in a child that we have not seen. More would be taken from every thread's stack.
_LEAST_ADDED_TLS = 2048
# Before this function came in glibc 2.35, an audit module made every call through a PLT slow and deep, unless
# LD_BIND_NOW was set.
_IN_NEWER_LOADER = b"_dl_audit_preinit"
_IN_CPYTHON = ("Py_Initialize", "_Py_Dealloc")


@dataclass
class Launch:
    # How a copy is found: by the audit module, in LD_LIBRARY_PATH, or there and by a wrapper of musl's dlopen.
    route: Literal["audit", "path", "musl"] = "audit"
    bound_now: list[LinkedFile] = field(default_factory=list)  # by the audit module
    binding_lazily: list[LinkedFile] = field(default_factory=list)  # all the same
    defaults: dict[str, str] = field(default_factory=dict)  # variables that are set unless the user has set them
    added_tls: int = 0
    needs_libpthread: bool = True  # for the heap wipe; since glibc 2.34 it is empty, and only slows the start
    static_programs: list[Path] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def tunable(self) -> str:
        """An entry for GLIBC_TUNABLES."""
        return f"{_TLS_TUNABLE}=0{_DEFAULT_TLS_TUNING + self.added_tls:0{_TUNING_DIGITS}o}"

    def allows_direct(self, library: LinkedFile) -> bool:
        """A file that is opened later could interpose on a slot that is bound lazily."""
        is_bound = not library.binds_lazily or any(file.path == library.path for file in self.bound_now)
        return self.route == "audit" and is_bound

    def use_of(self, copy: LibraryCopy) -> Use:
        if not copy.is_program:
            return Use.LOADED
        return Use.EXECUTED if self.route == "path" or Path(copy.stock) in self.static_programs else Use.MAPPED


def plan_launch(orders: Sequence[LoadOrder], chosen: Sequence[LinkedFile]) -> Launch:
    allocators = allocators_in(file for order in orders for file in order.files)
    launch = Launch(defaults={each.name: each.value for _, each in allocators.variables()})
    launch.gaps += allocators.gaps(copied=[str(file.path) for file in chosen])
    firsts = [order.first for order in orders]
    launch.static_programs = [file.path.resolve() for file in firsts if file.is_program and not file.interpreter]
    if all(order.first.is_for_musl for order in orders):
        launch.route = "musl"
        return launch
    if musl := [order.first.path.name for order in orders if order.first.is_for_musl]:
        launch.gaps.append(f"{some(musl)} will load no copies; give programs for musl a folder of their own")
    orders = [order for order in orders if not order.first.is_for_musl]
    loaders = [_loader_bytes(order) for order in orders]
    is_newer = all(_IN_NEWER_LOADER in loader for loader in loaders)
    is_tunable = all(_TLS_TUNABLE.encode() in loader for loader in loaders)
    tls = max(sum(file.tls_bytes + file.tls_alignment for file in order.at_start[1:]) for order in orders)
    unbindable = [file for order in orders for file in order.files if _has_undefined_imports(file, order)]

    launch.needs_libpthread = not is_newer
    obstacle = _tls_obstacle(orders)
    if not is_tunable and tls > _UNTUNED_TLS_RESERVE + _DEFAULT_TLS_TUNING:
        obstacle = "this glibc then has no room for the libraries' thread-local storage"
    if not is_newer and unbindable:
        obstacle = f"this glibc then needs LD_BIND_NOW, under which {unbindable[0].path.name} may not load"
    if obstacle:
        launch.route = "path"
        launch.gaps.append(
            f"a library found by RPATH or opened by its path stays stock, as LD_AUDIT cannot be used: {obstacle}"
        )
    elif is_tunable:
        launch.added_tls = max(tls, _LEAST_ADDED_TLS)

    if launch.route == "audit" and is_newer:
        lazy = {file.path: file for order in orders for file in order.files if file.binds_lazily and file.needed}
        launch.bound_now = [file for path, file in lazy.items() if all(path != each.path for each in unbindable)]
    elif not unbindable:
        launch.defaults["LD_BIND_NOW"] = "1"
    # Python opens its modules with RTLD_NOW.
    launch.binding_lazily = [file for file in unbindable if file.imports.isdisjoint(_IN_CPYTHON)]
    if names := sorted({file.path.name for file in launch.binding_lazily}):
        launch.notes.append(f"lazy binding stays on for {some(names)}, whose imports may not all be there at load")
    return launch


def _has_undefined_imports(file: LinkedFile, order: LoadOrder) -> bool:
    """A file may fail to load under immediate binding if its own dependencies do not define all its imports."""
    return file.binds_lazily and bool(file.imports.difference(*(other.defines for other in order.scope(file))))


def _loader_bytes(order: LoadOrder) -> bytes:
    loader = Path(order.first.interpreter or LOADER)
    return loader.read_bytes() if os.path.isfile(loader) and os.access(loader, os.R_OK) else b""


def _tls_obstacle(orders: Sequence[LoadOrder]) -> str | None:
    for file in (file for order in orders for file in order.at_start[1:] if file.tls_bytes):
        if file.tls_alignment > _TLS_ALIGNMENT:
            return f"glibc then cannot align the thread-local storage of {file.path.name}"
        if can_be_replaced(file) and "malloc" in file.defines and "__tls_get_addr" in file.imports:
            return f"glibc would then call the malloc of {file.path.name} to make the storage that this malloc uses"
    return None
