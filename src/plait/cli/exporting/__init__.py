"""The parts of `plait export`."""
