"""The commands, by topic. Each imports the store inside its function, so help is instant."""
