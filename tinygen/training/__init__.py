"""One update, the loop around it, and the processes that share it."""
