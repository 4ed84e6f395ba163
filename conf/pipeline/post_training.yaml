# From a pretrained model to a folder that has learnt from chats and from preferences. Needs both files and the hf extra.
sft: train experiment=finetune_chat data.path=chats.jsonl
dpo: train experiment=dpo model.name=${stage:sft} data.path=preferences.jsonl
score: eval ${stage:dpo}
model: export ${stage:dpo} ${stage:model}/folder
