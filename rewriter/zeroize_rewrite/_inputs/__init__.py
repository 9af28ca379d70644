"""What the user gives: options, files to find and read, places to write, and what must be refused."""
