"""Each task's Lightning module and data module."""
