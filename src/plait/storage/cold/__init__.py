"""Cold segments: their batches lie in a bucket, and a small stub stands for each in the data directory."""
