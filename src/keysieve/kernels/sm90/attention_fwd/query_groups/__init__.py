"""Neighbouring rows that read the keys they share once."""
