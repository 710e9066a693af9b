"""Objectives: the scores that attacks raise."""
