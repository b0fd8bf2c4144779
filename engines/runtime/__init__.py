"""What runs engines: the host, its turns, and the choice and guarding of plugins."""
