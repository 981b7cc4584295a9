"""`syrk`: a matrix times its own transpose, from one triangle's tiles."""
