# A flat file of token ids, mapped into memory.
_target_: onward.recipes.token_file.token_file
path: ???
dtype: uint16         # or uint32; little-endian
vocab_size: null      # null: the highest id plus one; a large file needs it set
context: 256          # tokens in a window
stride: null          # between training windows; null: the context
val_fraction: 0.01    # the end of the file is held out; 0: no validation
val_path: null        # validate on this file instead
test_path: null       # score this file at the end
