"""Harden real libraries and run other people's tests on them."""
