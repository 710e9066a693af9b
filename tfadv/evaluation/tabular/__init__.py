"""Tables in an evaluation: reading them with their threat, and showing their rows."""
