"""From a file of text, chats, labelled examples or pairs to the batches that a model takes."""
