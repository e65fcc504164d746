"""Runs a cell's workers on this machine."""
