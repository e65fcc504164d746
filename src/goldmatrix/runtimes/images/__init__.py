"""Builds the image of a stack."""
