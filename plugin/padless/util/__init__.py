"""Errors, files, integer ranges, field templates and extensions. Needs numpy alone, but for `disk`."""
