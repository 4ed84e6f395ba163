# For each prompt, a chosen reply and a rejected one, under the model's chat template. Needs the hf extra.
_target_: onward.recipes.lm.preferences.preferences
path: ???                                   # records with prompt, chosen and rejected: texts, or lists of messages
split: null                                 # the split of path to train on; null: train, with the others held out
tokenizer: ${oc.select:model.name,null}     # a name on the Hub, a run, a folder or a tokenizer.json
special_tokens: []                          # added to the tokenizer; their new embeddings train, also under LoRA
template: null                              # a .jinja file, or a model that has one; null: the tokenizer's own
context: 1024                               # a longer prompt and reply are truncated, and reported
truncate: false                             # true: go on even if most are longer than the default context
val_fraction: 0.1                           # of the records, with all of one prompt on one side; 0: no validation
val_path: null                              # validate on these files instead
test_path: null                             # score these files at the end
encoding: null                              # of files without a byte-order mark; null: UTF-8
keep: []                                    # the records' columns that `onward predict` copies into each row
