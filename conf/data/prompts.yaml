# Texts for a trained language model to continue or reply to. Only for `onward predict`.
_target_: onward.recipes.prompts.prompts
path: ???           # text or records, as a file, folder, glob or hf://owner/name
split: null         # read only this split; null: every file, or a dataset's train
field: null         # where a record has its prompt; null: as data=chat reads it, or its prompt or text
chat: null          # whether a text is a question under the chat template; null: if the run trained on chats
keep: []            # the records' columns to copy into each row
document: line      # a prompt of plain text: line, paragraph or file
encoding: null      # of files without a byte-order mark; null: UTF-8
