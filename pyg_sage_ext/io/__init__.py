"""Readers, writers and storage formats."""
