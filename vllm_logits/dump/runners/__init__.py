"""Scores blocks of examples, and writes each block as a shard.

`scorer` turns a `Backend` into a function from examples to records, which `sparse` may wrap.
`pipeline` runs one such function in this process, and `cluster` runs several on Ray, where it
also spreads the tokenizing. `ray_stream` feeds both of those pools.
"""
