"""The simulator: a graph lowered to arrays, and the compiled kernels that run it.

The event engine moves through time. At each instant all that ends does so first, then transfers start, oldest
first, and then nodes fill the free slots. Under "priority", a node that takes time starts only once the nodes
and transfers that take none have ended, so whatever they release competes with it.

The list stepper takes nodes and transfers in the policy's order, which is not time order. Each starts when it
is ready and its queue has a slot free of all that was taken before it. Gaps are never filled in later.

Under every policy, a node sends its outputs in turn, and then its messages in the order in which the graph
has their readers. A plan's order is therefore also the order of its messages.
"""
