"""PyTorch programs: `.pt2` files, read without torch, and exported programs and modules in memory."""
