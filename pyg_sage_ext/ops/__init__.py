"""Each op once, with its validation, autograd and fake tensors. Kernels are in `backends`."""
