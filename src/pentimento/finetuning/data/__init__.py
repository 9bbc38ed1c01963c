"""Reading a user's data, and turning it into batches for a model.

Data passes through these steps:

1. A source is a file, a list of rows or a `datasets.Dataset`. It is opened as a `Stream` of rows.
2. `Records` finds the columns of a stream, and draws its rows in a random order.
3. A reader tokenizes the rows into `Example`s. For a causal language model, a row is first parsed into a
   `Conversation` or a `Completion`, and a `ChatTemplate` marks the tokens of its responses.
4. A `Corpus` holds the examples, splits them by document, and pads or packs them into `Batch`es.
"""
