"""Finds a record's id and its content among its fields. `layouts.read` is the way in."""
