"""The parts of `plait demo`. Each tells a story, and returns its claims with whether they held."""
