"""Measuring what an attack did."""
