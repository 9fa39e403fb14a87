"""Composer's `DataSpec`, model wrappers and callbacks. The only folder that imports Composer."""
