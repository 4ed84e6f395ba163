"""Language data: corpora for pretraining, and chats for fine-tuning."""
