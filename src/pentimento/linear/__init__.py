"""Linear readouts, and the solvers that fit them. Nothing here knows about tasks or phases."""
