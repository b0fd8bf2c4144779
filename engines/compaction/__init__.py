"""Making a session smaller: choosing what a summary covers, and writing it."""
