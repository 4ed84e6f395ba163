# Text or records, as characters.
_target_: onward.recipes.text.text
path: null          # a file, folder, glob or hf://owner/name; null: Python's language reference
split: null         # read only this split; null: train, with validation and test held out
context: 64         # characters in a window
stride: null        # between training windows; null: the context, so an epoch is one pass; 1: any offset
val_fraction: 0.1   # the end of the text is held out; 0: no validation
val_path: null      # validate on these files instead
test_path: null     # score these files at the end
encoding: null      # of files without a byte-order mark; null: UTF-8
field: text         # where a record has its text
