"""There is one engine for each back end. Only validation's children import them."""
