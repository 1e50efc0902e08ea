"""The best that PyTorch offers without a hand-written kernel: compiled layers, packed batches and CUDA graphs.

Where the two differ, this peer has the cheaper task. Its residual stream and gradients are in the compute dtype, it
is compiled for one shape, and it knows in advance where each row stops.
"""
