"""Pages, tables and charts, built from the outputs of the scoring stages without any model."""
