"""Loops and branches: four ops that run subgraphs, and the ways to build them."""
