"""One module for each framework. Each imports its framework, so import only the one you use."""
