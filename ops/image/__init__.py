"""`sd.image`: resizing, cropping and colour. Images are channels first, [..., C, H, W]."""

from samediff.ops.image.boxes import *
from samediff.ops.image.colour import *
from samediff.ops.image.resizing import *
