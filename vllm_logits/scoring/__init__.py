"""Turns prompts, completions and windows into requests, and their rows back into results.

inputs (what a caller gave) -> `tokens/` (ids and targets) -> plan (requests) -> results

`engine` runs the requests on an `LLM`, through `running`. The client runs them on a server.
"""
