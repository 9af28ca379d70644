"""What follows from the summaries of all the functions together."""
