_target_: gated.data
path: rows.txt
