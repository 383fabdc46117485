"""Other libraries' kernels, by their own names and conventions, as thin adapters over our operations."""
