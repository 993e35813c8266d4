"""Datasets, read where they lie: one file a format."""
