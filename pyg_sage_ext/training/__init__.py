"""The Lightning modules, their data modules, `fit` and `load`."""
