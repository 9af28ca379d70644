"""The code that clears the registers and the stack as a call returns.

A call runs through it in this order:

    trampolines    makes a frame, arms the tripwire and calls the real function; `callers` tells it when it need not
    frames         counts the call among the `hints`, as their owner or as a guest
    stubs          leads the library's own calls past a mark, where they need one
    detours        does the same for instructions that are no direct call, and patches a frameless function's exits
    marks          lowers the owner's floor, or lays a `trail`; or else inner_frames makes a frame that wipes for itself
    registers      clears the scratch registers once the function has returned
    wipe           checks the tripwire, zeroes the stack and returns to the caller

`exceptions` and `signal_frames` deal with calls that are interrupted, `leaving` with those that wait or do not return,
and `partial` with a boundary inside a program.
A routine's name is a symbol of the hardened file, so renaming a routine changes the output.
"""
