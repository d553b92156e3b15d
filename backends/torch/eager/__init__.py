"""The eager engine: the model as torch operations under autograd, which defines the gradient."""
