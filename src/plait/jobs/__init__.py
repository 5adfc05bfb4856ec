"""What the log holds of stream jobs. It needs no Polars, so a server can report on them."""
