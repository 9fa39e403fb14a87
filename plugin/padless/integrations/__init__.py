"""Each host that padless plugs into has a folder here, which is the only place that imports that host."""
