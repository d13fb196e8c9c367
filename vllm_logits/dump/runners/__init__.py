"""Scores blocks of examples, and writes each block as a shard.

`scorer` turns a `Backend` into a function from examples to records, which `sparse` may wrap.
`pipeline` runs one such function in this process, and `cluster` runs several on Ray.
"""
