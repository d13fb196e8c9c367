"""The wrappers around vLLM. `seams` lists them all; a request passes through them in this order:

(http ->) admit -> selection -> capture, with taps -> carrier -> assemble (-> http)

Each wrapper takes the method that it wraps, and then that method's own arguments.
"""
