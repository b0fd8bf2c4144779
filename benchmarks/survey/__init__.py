"""Every operation that a user can call, timed on awkward inputs beside a peer or a floor."""
