# Records, paragraphs of text or source files, under a pretrained tokenizer. Needs the hf extra.
_target_: onward.recipes.documents.documents
path: ???                                   # a file, folder, glob or hf://owner/name
split: null                                 # read only this split; null: train, with validation and test held out
document: null                              # of plain text: paragraph, line or file; null: file for code, else paragraph
tokenizer: ${oc.select:model.name,null}     # a name on the Hub, a run, or a folder
special_tokens: []                          # added to the tokenizer; their new embeddings train, also under LoRA
context: 256                                # a longer document is cut into parts
val_fraction: 0.1                           # the last samples are held out; 0: no validation
val_path: null                              # validate on these files instead
test_path: null                             # score these files at the end
bucket: ${batch_size}                       # batch samples of similar length; null: a plain shuffle
encoding: null                              # of files without a byte-order mark; null: UTF-8
field: text                                 # where a record has its text
