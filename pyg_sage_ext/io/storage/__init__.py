"""Saved models and graph directories."""
