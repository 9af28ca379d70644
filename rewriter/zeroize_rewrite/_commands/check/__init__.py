"""Makes the evaluator's whole test: search the stock program, harden it, search it again, and write the pack."""
