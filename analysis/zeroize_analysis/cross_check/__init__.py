"""A second opinion on the call graph and the depths, from angr. See docs/proof.md."""
