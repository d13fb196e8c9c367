"""Scores a corpus into a store, for `write_store` and for `vllm-logits dump`.

`task` holds the options, and `model_info` the facts about the model. `job` then runs these stages:

1. `readers/` reads the input as items, one for each record.
2. `records/` finds each item's id and content.
3. `encoder` tokenizes that content into `examples`, and `blocks` groups those, one block a shard.
4. `runners/` scores the blocks on a `Backend` or on Ray, and writes the shards.
5. `writer` commits each shard to the manifest. `resume` first checks a store that is continued.

`progress`, `tally` and `summary` report to the user.
"""
