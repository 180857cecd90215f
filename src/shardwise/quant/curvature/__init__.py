"""The top and the mean eigenvalue of each block's Hessian, from Hessian-vector products."""

from shardwise.quant.curvature.measure import curvature
