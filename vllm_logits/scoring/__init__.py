"""Turns token ids into requests, runs those on a model, and joins the rows that come back.

    arguments   checks what a caller gave, and `tokens/` then makes ids and targets of it
    plan        makes the fewest requests that give each prompt its rows
    backend     is the interface of a model that runs those requests
    scorer      drives a plan on any `Backend`, for `score` and for longer jobs

`engine_backend` implements the interface for an `LLM`, and `client/backend.py` for a server.
`identity` tells whether a back end still runs the same model.
"""
