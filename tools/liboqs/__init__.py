"""liboqs, which has no profile, under `app` with no options."""
