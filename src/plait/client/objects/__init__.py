"""Handles to shared objects. Making one sends nothing."""
