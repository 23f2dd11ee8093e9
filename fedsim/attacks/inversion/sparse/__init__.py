"""Gradient inversion by greedy sparse recovery over a prefix tree. The method is fedsim's own.

A gradient is a sum with one *term* for each predicted token, and that term depends only on the
token and its prefix. So every *edge* of the tree of all prefixes has a term that the server can
compute, and the update is a sparse sum of them, however many tokens it holds. An edge that one
record takes has the *unit weight*: the learning rate over the tokens in the batch.

The search is of the kind of orthogonal matching pursuit, with a dictionary that grows. A *pass*
whitens the residual, follows the edges whose terms correlate with it, and subtracts the paths that
are records. Each record that is subtracted makes the rest easier.

    passes.py    the loop, from state to state
    presets.py   every tuned threshold, with its reason
    readout/     the dictionary of the last MLP, in closed form: for full weights and large batches
    pursuit/     the dictionary of many narrow layers, by autograd: for LoRA and any other model
    fields/      the pursuit's beam search, with known forms as a constraint

`attacks/reference_readout.py` and `attacks/reference_pursuit.py` are each one short, slow file.
"""
