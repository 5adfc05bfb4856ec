"""Objects that every server holds and writes by itself, and that merge when servers meet."""
