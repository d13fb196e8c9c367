"""Turns prompts, completions and windows into requests, and their rows back into results.

inputs (what a caller gave) -> tokens (where a completion begins) -> plan (requests) -> results

`engine` runs the requests on an `LLM`, and the client runs the same ones on a server.
"""
