"""The code that an audit adds to a library. It shares no judgement with the trampolines that it may be watching."""
