"""`python -m padless.verify`: test and time attention on this machine. Needs torch, transformers and numpy alone."""
