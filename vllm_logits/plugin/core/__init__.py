"""Code that runs in vLLM's engine core, as the scheduler looks a request up in the prefix cache.

`stale_cache.py` hides the blocks that older weights computed. `cache_limit.py` then ends the cache
hit before the first wanted row. Rows pass back through this process in `ipc/carrier.py`.
"""
