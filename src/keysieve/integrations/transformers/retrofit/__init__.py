"""Training a dense model's indexers on text, and measuring what they keep. The commands are its interface."""
