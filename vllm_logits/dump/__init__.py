"""A corpus in, a store out. `job` runs these steps, and `task` holds the flags that they follow.

1. Files into items: `corpus`, `formats` (with `tables`, `arrow` and `json_values`), `items`.
2. Items into content: `records`, `chat_layouts`.
3. Content into tokens: `encoder`, `chat_tokens` (with `turns` and `chat_losses`), by the model's
   `teacher`. The results are `examples`, which `blocks` groups, one block for each shard.
4. Tokens into rows: `pipeline`, on an engine (`local`), a `server` or Ray (`cluster`), and then
   perhaps into `sparse` vectors.
5. Rows into a store: `writer`. A resumed store is checked by `identity` and `upgrade`.
6. Reports: `progress`, `tally`, `repeats`, `summary`.
"""
