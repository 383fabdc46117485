"""Views of the engines' paged caches."""
