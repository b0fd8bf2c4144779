"""One reader for each foreign format. Each turns a file into sources, and knows no store."""
