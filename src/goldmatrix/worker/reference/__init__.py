"""Computes a case's float64 reference, and how far rounding can move its outputs."""
