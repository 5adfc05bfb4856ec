"""Handles to available objects and flake ids. Making one sends nothing."""
