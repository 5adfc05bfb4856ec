"""The one error that the benchmarks raise themselves."""


class BenchmarkError(Exception):
    """A measurement could not be made, or could not be trusted."""
