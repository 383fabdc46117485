"""The `keysieve` command."""
