"""A service that streams prefetched, collated, rank-sharded batches to training jobs."""
