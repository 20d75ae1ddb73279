"""Codes and their scales, as lazy float32 tensors. Each kind is a module of this package with a KIND."""

from porting.quantised.dequantising import dequantised, rounding_dtype
from porting.quantised.statement import stated_quantisation, without_quantisation

__all__ = ["dequantised", "rounding_dtype", "stated_quantisation", "without_quantisation"]
