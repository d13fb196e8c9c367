"""What passes between a worker, the engine core and the front end. All three run this code.

`carrier.py` takes each step's rows, as the packets of `packet.py`, from a worker to the front end.
It hands large buffers to `mailbox.py`. `specs.py` takes each request's options the other way.
`weight_loads.py` tells the engine core that a worker in its process has new weights.
"""
