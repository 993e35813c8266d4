"""The client of dataservice."""
