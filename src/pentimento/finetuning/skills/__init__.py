"""The suite of skills, by which a diagnosis says what a chat model has lost. No repair trains on it or selects by it.

`suite.py` loads the prompts, `checks.py` scores a response, `evaluate.py` asks the models, and `verdicts.py` compares
them.
"""
