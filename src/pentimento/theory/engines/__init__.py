"""Three ways to train a student through one phase: `ode`, `sgd` and `weights`.

Each has a function `train(phases) -> trajectories`, whose types are in `phase`.
"""
