"""The hardware that kernels are compiled for and run on: this processor, or an NVIDIA GPU."""
