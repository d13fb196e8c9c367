"""A corpus in, a store out.

corpus (files) -> formats (items) -> examples (tokens) -> blocks -> an engine, a server or Ray
    -> writer (shards and the manifest)
"""
