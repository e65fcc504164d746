"""Runs the selected cells, has their cases judged, and keeps the results in the run's folder."""
