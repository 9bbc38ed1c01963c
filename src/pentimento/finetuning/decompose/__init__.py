"""Decompose what a fine-tuned model lost into a change of the head, rigid misalignment, deformation and forgetting.

The decomposition follows Anthes et al. (2023). Start with `predictors` or `embedders`, which diagnose a pair of
checkpoints. They score each example under several readouts (`curves`), some of which go through a fitted map (`maps`),
and turn the scores into the variables of a result (`summary`). `blocks` attributes the damage to the model's blocks,
`steps` compares the checkpoints of a run, and `monitor` decomposes a model that is still training.
"""
