"""The one loop that every attack runs, and the parts that it is made of. Nothing here knows a task."""
