"""Turns what the commands found into sentences, tables and files. Only cli and plugin import it."""
