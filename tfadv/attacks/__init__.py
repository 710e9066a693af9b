"""The public attack layers."""
