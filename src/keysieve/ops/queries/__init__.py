"""Rotating and quantising a layer's queries."""
