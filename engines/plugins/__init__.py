"""Where engines and memory plugins come from: the configuration, discovery and installation."""
