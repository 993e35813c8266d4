"""Pipelines, the sample cache, worker pools and prefetch. No HTTP."""
