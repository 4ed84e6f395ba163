# Conversations under the model's chat template, with the loss on the replies. Needs the hf extra.
_target_: onward.recipes.lm.chat.chat
path: ???                                   # records with messages, with prompt and completion, or as ShareGPT's or Alpaca's
split: null                                 # the split of path to train on; null: train, with the others held out
tokenizer: ${oc.select:model.name,null}     # a name on the Hub, a run, a folder or a tokenizer.json
special_tokens: []                          # added to the tokenizer; their new embeddings train, also under LoRA
template: null                              # a .jinja file, or a model that has one; null: the tokenizer's own
date: null                                  # for a template that prints today's; null: that of the weights, or else 2024-07-26
context: 1024                               # a longer conversation is truncated, and reported
truncate: false                             # true: go on even if most conversations are longer than the default context
pack: true                                  # fill each sample with several conversations, which never see each other
val_fraction: 0.1                           # of the conversations; 0: no validation
val_path: null                              # validate on these files instead
test_path: null                             # score these files at the end
encoding: null                              # of files without a byte-order mark; null: UTF-8
keep: []                                    # the records' columns that `onward predict` copies into each row
