"""One engine a back end. They are imported in validation children alone."""
