"""Backups of a live log in a bucket, and data directories made from them."""
