# Records with a text and its class, such as the rows of a CSV. Needs the hf extra.
_target_: onward.recipes.labelled_text.labelled_text
path: ???                                   # a file, folder, glob or hf://owner/name
field: text                                 # where a record has its text
label: label                                # and its class
names: null                                 # the classes in order, which also name the labels 0, 1, ...; null: sorted
split: null                                 # read only this split; null: train, with validation and test held out
tokenizer: ${oc.select:model.name,null}     # a name on the Hub, or a folder
context: null                               # a longer text loses its end; null: what the model takes, up to 512
val_fraction: 0.1                           # of each class, unless there are validation files
val_path: null
test_path: null                             # texts to predict; those with a label are scored at the end
encoding: null                              # of files without a byte-order mark; null: UTF-8
