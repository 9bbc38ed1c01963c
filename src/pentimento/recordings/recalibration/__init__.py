"""A new decoder for a later day, from the reference day, a few labelled trials and the unlabelled ones.

| method, as a result names it | module | what it does |
|---|---|---|
| "follow" | `drift_model` | estimates where each stimulus's mean response has moved, by expectation-maximisation |
| "ignore" | `self_training` | reads only the directions on which both days agree, with pseudo-labels |
| "adjust" | `adjust` | corrects the old decoder with the labelled trials alone |

`selection` picks one, and `significance` tests whether its decoder beats the old one.
"""
