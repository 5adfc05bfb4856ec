"""The machine of one namespace of consistent objects."""
