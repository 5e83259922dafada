"""Hybrid models, in which attention alternates with recurrent layers or short convolutions."""
