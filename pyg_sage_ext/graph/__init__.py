"""The typed in-memory graph: ids, schema, indices, splits, and a mutable form."""

from pyg_sage_ext.compat import patch_type_evaluation

patch_type_evaluation()
