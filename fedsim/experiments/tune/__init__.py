"""`fedsim tune`: finding settings at which a model learns under DP-SGD."""
