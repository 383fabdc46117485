"""The same calls again and again on a busy GPU, where a race would change a bit."""
