"""The cases of the property suite. Every module here is imported, and registers its own."""
