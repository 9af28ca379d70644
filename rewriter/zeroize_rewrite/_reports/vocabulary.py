"""What the values in reports mean, in the words that every page and summary uses."""

from .audit import Verdict
from .model import EntryKind
from .search import Moment, PlaceKind

# In these tables the values that most need attention come first, which is the order of a page's rows.
GRADES: dict[str, str] = {
    "uncovered": "could not be hardened",
    "waived": "left out on purpose",
    "assumed": "wiped with an allowance for outside code",
    "tracked": "wiped to a depth recorded at run time",
    "bounded": "wiped to a static bound",
    "untouched": "leaving nothing, or never returning",
}
VERDICTS: dict[Verdict, str] = {
    "residue": "a call left something on the stack or in a register",
    "incomplete": "nothing was seen, but a call was not observed in full",
    "clean": "every call left nothing",
    "not called": "this run says nothing about it",
}
PLACES: dict[PlaceKind, str] = {
    "freed heap": "a block that was given back to the allocator",
    "dead stack": "left by a function that has returned",
    "register": "of a thread, as it stood",
    "stack": "of a thread that was running on another",
    "heap": "in use or freed: this allocator does not tell",
    "anonymous memory": "mapped by the program or by its own allocator",
    "live heap": "a block that is in use",
    "live stack": "within the frame of a running function",
    "file data": "a global variable or a constant",
    "arguments": "the command line or the environment",
    "mapped file": "the content of a file",
    "shared memory": "other processes may see it too",
    "dump": "a raw dump, which does not tell what the memory was used for",
}

ENTRY_KINDS: dict[EntryKind, str] = {"export": "exported", "table": "reached by pointer", "call": "called directly"}
MOMENTS: dict[Moment, str] = {"running": "while it ran", "exit": "at its exit", "core": "in its core file"}

AUDIT_LIMIT = "An audit speaks for the calls that one program made, and for the code that one processor was given."
SEARCH_LIMITS = (
    "A search speaks for one moment of one run, and for the secrets that it was given.",
    "A search finds each third of a key of 15 bytes or more. It may miss another piece of under 15 bytes, and misses "
    "a derived value whose form it does not know.",
    "The kernel's own memory, such as its buffers for files and sockets, was not searched.",
)
