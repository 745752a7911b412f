"""Studies: sets of DVC experiments, and the tables and charts that compare them."""
