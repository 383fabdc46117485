"""keysieve inside other libraries. Each is imported on its own, and needs its library installed."""
