"""Looking after a store: erasing, deleting, verifying, measuring and backing up."""
