"""Every operator, interface and command, timed briefly. `make bench-wide` runs it."""
