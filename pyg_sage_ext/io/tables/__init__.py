"""Edge and node tables to a `Graph`."""
