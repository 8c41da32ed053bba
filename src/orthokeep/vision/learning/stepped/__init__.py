"""Learning by steps: gradient steps that the memory projects. It needs PyTorch."""
