"""Scores blocks of examples, and writes them as shards."""
