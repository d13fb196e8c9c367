"""Reads files as records."""
