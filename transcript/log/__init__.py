"""The log itself: appending to it, reading it, and the changes that it records."""
