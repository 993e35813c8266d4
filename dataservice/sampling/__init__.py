"""Which sample goes where: pure integers, no I/O."""
