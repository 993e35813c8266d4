"""The operations of text detection, as DBNet names them."""
