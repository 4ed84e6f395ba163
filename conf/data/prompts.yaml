# Texts for a trained language model to continue or reply to. Only for `onward predict`.
_target_: onward.recipes.prompts.prompts
path: ???           # text, JSON Lines or Parquet, as a file, a folder or a glob
field: prompt       # where a record has its prompt; else its messages, or its text
document: line      # a prompt of plain text: line, paragraph or file
encoding: null      # of files without a byte-order mark; null: UTF-8
