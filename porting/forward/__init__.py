"""Forward passes on weights that stay on the disk: the products, and the record of what a pass saw."""

from porting.forward.passes import ForwardPass
from porting.forward.products import DryProducts, Products
from porting.forward.trace import Batch, Sketch, Trace

__all__ = ["Batch", "DryProducts", "ForwardPass", "Products", "Sketch", "Trace"]
