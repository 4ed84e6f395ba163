# Prompts for task=grpo, whose reward is given each one's whole record. Needs the hf extra.
_target_: onward.recipes.lm.questions.questions
path: ???                                   # records with a prompt or question, or with messages
split: null                                 # the split of path to train on; null: train, with the others held out
field: null                                 # where a record has its prompt; null: one of the usual names
chat: null                                  # whether a text is a question under the chat template; null: if there is one
tokenizer: ${oc.select:model.name,null}     # a name on the Hub, a run, a folder or a tokenizer.json
special_tokens: []                          # added to the tokenizer; their new embeddings train, also under LoRA
template: null                              # a .jinja file, or a model that has one; null: the tokenizer's own
context: 1024                               # a prompt with more tokens is refused
val_fraction: 0.1                           # of the records, with all of one prompt on one side; 0: no validation
val_path: null                              # validate on these files instead
test_path: null                             # score these files at the end
keep: []                                    # the records' columns that `onward predict` copies into each row
encoding: null                              # of files without a byte-order mark; null: UTF-8
