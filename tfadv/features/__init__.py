"""Feature networks for NRDM."""
