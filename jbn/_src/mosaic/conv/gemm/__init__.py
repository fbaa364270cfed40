"""The implicit GEMM: dense and grouped convolution and its data gradient, with fused work.

A block stays on its SM, and holds or streams its weights. Each of its warpgroups takes a *tile* of
pixels in each *turn*. For each tap it copies the same box of the source at a shifted origin, and
TMA supplies the padding.
"""
