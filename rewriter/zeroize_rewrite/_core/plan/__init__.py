"""Decides what must be added to a library and changed in it, from the analysis's facts and the policy.

`plan.make_plan` takes these steps, each of which has a module:

    analysed           runs the analysis; `selection`, `part` and `part_entries` choose a partial boundary
    strategy           decides how each function can be wrapped
    depths, reserves   decide how much stack each function reserves, and which calls pass a mark
    entries            grades each entry point and describes its trampoline
    exits              decides what the exits of frameless functions wipe
    internal_patches   lists the calls that go through a stub, and the instructions that move to a detour
    linking            decides which slots skip their trampolines, and whether the library joins a group

`isolation`, `callbacks` and `heap` serve --isolate and --wipe-heap. `budget` and `nesting` account for extra stack.
`release_functions` and `release_wipes` serve --wipe-allocators and a policy's pools.
"""
