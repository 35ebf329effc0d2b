"""From a lowered graph to Python with the network's structure. PyTorch and Keras share all of it.

A framework's `Speller` turns each node into a statement. `structure` finds the blocks that repeat, their
parameters and their loops, and the framework's `Printer` writes them out.
"""
