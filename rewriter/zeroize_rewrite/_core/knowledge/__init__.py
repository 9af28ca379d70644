"""What is known about a library from outside its code: headers, DWARF, policies and profiles."""
