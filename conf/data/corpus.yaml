# A weighted mixture of sources of any size, tokenized once into a cache and packed. Needs the hf extra.
_target_: onward.recipes.lm.corpus.corpus
sources: {}                                 # by name, each with these keys:
#   path:                                   # text, code or records, as a file, folder or glob; a saved dataset; or hf://owner/name
#   split: null                             # read only this split; null: train, with validation and test held out
#   weight: 1                               # its share of the tokens, against the other weights
#   field: text                             # where a record has its text
#   val_path: null                          # validate on these files, and hold nothing out
#   test_path: null                         # score these files at the end
#   document: null                          # of plain text: paragraph, line or file; null: file for code, else paragraph
#   encoding: null                          # of files without a byte-order mark; null: UTF-8
tokenizer: ${oc.select:model.name,null}     # a name on the Hub, a run, a folder or a tokenizer.json
special_tokens: []                          # added to the tokenizer; their new embeddings train, also under LoRA
context: 1024                               # tokens in a row; a longer document is cut into parts
val_fraction: null                          # of each source's documents; null: 1%, up to about 2M tokens; 0: none
separate: false                             # true: the documents in a row do not see each other
cache: null                                 # a folder; null: ~/.cache/onward/corpus
