"""One module for each optimizer. `spec/optimizers.py` has the table that names them."""
