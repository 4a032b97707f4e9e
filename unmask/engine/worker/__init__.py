"""All that lives on the device: the model, its KV, a step's inputs and the CUDA graphs."""
