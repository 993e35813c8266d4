"""Specs, config files and the component registry."""
