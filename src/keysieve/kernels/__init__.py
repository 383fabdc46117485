"""How the operations run: plans, launches and device code, by architecture. Nothing here imports `ops`."""
