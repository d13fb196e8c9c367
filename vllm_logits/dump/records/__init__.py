"""Finds the id and the content of a record."""
