"""A corpus in, a store out. `job` runs these steps, and `task` holds the flags that they follow.

1. Files into items: `corpus` (with `splits`), `formats` (with `compression`, `tables`, `arrow` and
   `json_values`), `items`.
2. Items into inputs: `records`, with `chat_fields` and `masks`.
3. Inputs into `examples`: `encoder`, which has the model's `teacher` run `tokens/` on them.
   `blocks` groups the examples, one block for each shard.
4. Examples into rows: `pipeline`, on an engine (`local`), a `server` or Ray (`cluster`), and then
   perhaps into `sparse` vectors.
5. Rows into a store: `writer`. `resume` checks a store that is continued.
6. Reports: `progress`, `tally`, `repeats`, `summary`.
"""
