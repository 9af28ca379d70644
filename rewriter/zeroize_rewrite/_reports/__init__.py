"""The report: its model, and its forms as JSON and as a page."""
