"""The plugins for SGLang and vLLM. `keysieve_plugins` holds their entry points."""
