"""Requests for logits: the options that a user writes, the `Spec` they become, and their cost.

A user's `View` (in `options`) is bound to one request's rows as a `ViewSpec`. That and its source
make a `Part`, and a request's parts make its `Spec` (in `spec`). `columns` and `cost` give sizes.
"""
