"""The physical units and timesteps of neuron and synapse models."""
