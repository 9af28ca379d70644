"""Builds the samples, hardens them, and measures what their calls leave behind."""

import pytest

pytest.register_assert_rewrite("support.running")
