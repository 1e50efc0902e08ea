"""The zoo in eager PyTorch, with the checkpoints' tensor names and each architecture's default settings.

Scans are chunked matrix products where they can be, and otherwise loops over `unbind`, whose backward pass is linear
in length. That of transformers' Mamba and RWKV, which index each step, is quadratic.
"""
