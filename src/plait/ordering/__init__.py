"""The total order: cuts, the changes they carry, the sequencer that makes them, the box that keeps them."""
