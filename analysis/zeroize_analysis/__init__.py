"""Binary in, frozen facts out. Private to zeroize-rewrite: the public API is `zeroize_rewrite`."""
