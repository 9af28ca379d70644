"""Asks angr for the targets of jump tables.

Decoding finds direct calls as well as angr does, at a tenth of the cost, so angr gets only the control flow that
needs its slicing. Its answers are added to those of `Targets.cases` and never replace them: angr misses tables.
"""

from collections.abc import Collection

from zeroize_analysis.elf.image import Image

from .engine import angr_project


def jump_targets(image: Image, regions: Collection[tuple[int, int]]) -> dict[int, set[int]]:
    """For each indirect jump in the given functions, the targets that angr resolves."""
    # As a blob, with no ELF parsing and no relocation: tables of offsets need neither.
    layout = [(load.offset, load.address, load.file_size) for load in image.loads if load.file_size]
    start = image.start
    loading = {"backend": "blob", "arch": "amd64", "segments": layout, "base_addr": start, "entry_point": start}
    with angr_project(image, loading, simos="linux") as project:
        graph = project.analyses.CFGFast(
            regions=sorted(regions),
            function_starts=[start for start, _ in regions],
            start_at_entry=False,
            symbols=False,
            function_prologues=False,
            force_smart_scan=False,
            force_complete_scan=False,
            data_references=False,
            eh_frame=False,
        )
        return {table.ins_addr: set(table.jumptable_entries or ()) for table in graph.jump_tables.values()}
