"""`onward doctor`."""
