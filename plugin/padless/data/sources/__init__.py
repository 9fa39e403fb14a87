"""Finds the files that paths and addresses name, and reads their rows."""
