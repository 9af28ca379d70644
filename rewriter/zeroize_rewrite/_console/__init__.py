"""What every command shares on a terminal: options, progress, summaries and exit codes."""
