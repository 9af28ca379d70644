"""Numbers in, machine code and unwind rules out. Private to zeroize-rewrite."""
