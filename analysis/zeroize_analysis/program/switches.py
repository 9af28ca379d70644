"""angr's view of the functions that jump through tables.

Decoding finds direct calls as well as angr does, at a tenth of the cost, so angr gets only the control flow that
needs its slicing. Its answers are added to those of `Targets.cases` and never replace them: angr misses tables.
"""

import io
import logging
from collections.abc import Collection

from zeroize_analysis.elf.image import Image


class EngineError(Exception):
    pass


def jump_targets(image: Image, regions: Collection[tuple[int, int]]) -> dict[int, set[int]]:
    """For each indirect jump in the given functions, the targets that angr resolves."""
    muted = logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # angr warns about every instruction that it cannot lift
    try:
        import angr

        # As a blob, with no ELF parsing and no relocation: tables of offsets need neither.
        layout = [(load.offset, load.address, load.file_size) for load in image.loads if load.file_size]
        start = image.loads[0].address
        options = {"backend": "blob", "arch": "amd64", "segments": layout, "base_addr": start, "entry_point": start}
        project = angr.Project(io.BytesIO(image.data), main_opts=options, auto_load_libs=False, simos="linux")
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
    except Exception as error:  # angr raises many kinds on code that it does not understand
        raise EngineError(type(error).__name__) from error
    finally:
        logging.disable(muted)
