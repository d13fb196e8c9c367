"""A corpus in, a store out.

corpus (files) -> formats (items) -> records, chats (content) -> examples, turns (tokens) -> blocks
    -> pipeline, on an engine (local), a server or Ray (cluster) -> writer (shards, the manifest)
"""
