"""Sizes and intervals of the stored log. The simulation shrinks them, so that rare paths run."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    # A segment ends at either limit. Together they bound the work of a restart and of one rewrite.
    segment_bytes: int = 128 << 20
    segment_batches: int = 1 << 16
    block_bytes: int = 2 << 20  # how much the rewrite and recovery hold at a time
    index_cache_bytes: int = 48 << 20
    index_idle_seconds: float = 30.0  # an index that is not used leaves the cache within twice this

    # Kept for changes such as a trim, which must be logged even when the disk is full.
    journal_reserve_bytes: int = 256 << 10
    journal_growth_bytes: int = 16 << 20
    disk_reserve_bytes: int = 256 << 20  # or a sixteenth of the disk, if that is less

    page_bytes: int = 2 << 20
    page_batches: int = 4096
    page_records: int = 1 << 16

    cold_min_bytes: int = 64 << 10  # a segment with less stays on the disk
    cold_part_bytes: int = 4 << 20
    cold_chunk_bytes: int = 256 << 10  # the least that is asked of the bucket
    cold_cache_bytes: int = 32 << 20
    cold_survey_seconds: float = 3600.0  # between two listings of all the parts
    cold_grace_seconds: float = 7 * 24 * 3600.0  # that a twin of the data directory has to fetch its parts

    producer_idle_ms: int = 24 * 3600 * 1000
    producers: int = 100_000  # pairs of producer and partition that are remembered

    upkeep_seconds: float = 1.0
    sort_after_seconds: float = 30.0  # by then the readers at the tail have left a closed segment
    dead_data_seconds: float = 600.0  # the longest that even a little removed data stays on disk
    compact_after_seconds: float = 30.0  # times a topic's dirty ratio: how long new records may gather
    compaction_keys: int = 1 << 18  # that one sweep remembers, at about 130 bytes each
    abort_seconds: float = 300.0  # the least that an aborted transaction stays listed
    aborts: int = 10_000  # unless there are this many
    scrub_seconds: float = 20.0  # the least between two checks of all the files
    copy_after_seconds: float = 30.0  # how long a server may be down before its shards are copied
    prune_cuts: int = 1000  # how many cuts may leave the consensus box before any does
