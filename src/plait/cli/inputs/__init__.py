"""Turns files and pipes into records, a large chunk at a time."""
