"""Accounts for every loaded byte of a hardened file. It reads the two files and the manifest, and no analysis."""
