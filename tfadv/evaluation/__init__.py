"""`tfadv.evaluate`. Start with `evaluate.py`, which calls the other files in the order of an evaluation."""
