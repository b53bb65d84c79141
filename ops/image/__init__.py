"""`sd.image`: resizing, cropping and colour."""
