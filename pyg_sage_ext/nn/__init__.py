"""The layers, the encoder built from them, and the unsupervised loss."""

from pyg_sage_ext.compat import patch_type_evaluation

patch_type_evaluation()
