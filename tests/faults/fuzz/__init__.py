"""Bad input: each parser gives a result or a typed error, and never writes in part."""
