"""Development commands: `python -m tools.corpus` and `python -m tools.benchmark`. Not part of the wheel."""
