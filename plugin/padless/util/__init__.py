"""Errors, files, integer ranges, field templates and extensions.

Only `disk` and `checked` need a library other than numpy.
"""
