"""Graphs as text and pictures."""

from samediff.display.drawing import Drawing

__all__ = ["Drawing"]
