"""Known-answer tests of stripped programs that have ring, AWS-LC or OpenSSL linked in."""
