"""The backend for many machines. It needs the `postgres` extra, so it is imported on first use."""
