"""`sd.quantize`: finds a graph's layers, calibrates them, and makes them round."""
