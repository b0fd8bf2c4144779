"""The operations on the log, each written once, as a plain function of a Core connection."""
