"""Language data under a pretrained tokenizer: corpora for pretraining, and chats for fine-tuning."""
