"""Labelled data sets on disk, read one example at a time. Nothing here imports TensorFlow."""

from tfadv.data.columns import read_columns
from tfadv.data.dataset import Dataset, Entry, Example
from tfadv.data.layouts import KINDS, read

__all__ = ["KINDS", "Dataset", "Entry", "Example", "read", "read_columns"]
