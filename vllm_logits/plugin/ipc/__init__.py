"""What passes between a worker, the engine core and the front end. All three run this code.

`carrier.py` takes each step's rows from a worker to the front end, and hands large buffers to
`mailbox.py`. `weight_loads.py` tells the engine core that a worker in its process has new weights.
"""
