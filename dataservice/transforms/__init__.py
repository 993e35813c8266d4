"""Operations on samples and batches, and collation."""
