"""The read-out: sparse recovery from the last MLP, whose terms have a closed form.

That layer's update is Σₜ wₜ aₜ δₜᵀ. The activation aₜ depends on a prefix alone, and the output
gradient δₜ is a simple function of the prefix's final state and the next token. So one matrix
product tests every token after a prefix, which is why a batch of 128 takes minutes. An edge's
*count* is its weight over the unit weight: the number of records that seem to take it.

    attack.py            the options, and the answer
    search.py            one pass: propose, grow, decode, prune, whiten again
    dictionary.py        the residual's correlation with every next token
    initial_bigrams.py   where records may start
    growth.py            extending the tree from left to right
    fit.py               the edges so far, and their weights
    decode.py            from weighted edges to records, and which of them are verified
    local_edits.py       whole records to try against typical mistakes
    head_prior.py        a prior on each edge, from the LM head's update
    surrogate.py         several local steps
"""
