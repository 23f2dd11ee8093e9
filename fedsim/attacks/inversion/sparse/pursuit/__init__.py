"""The pursuit: sparse recovery from many narrow layers, whose terms come from autograd.

LoRA's update has a rank that one record fills. But rank 32 on a small model still gives 700,000
numbers for a few hundred terms, so those can be found one by one.

    attack.py         the options, and the answer
    search.py         one pass: propose, grow, select, repair, subtract, whiten again
    target.py         which layers to read, and their gradient
    sketch.py         makes any other trained layer look like LoRA's
    dictionary.py     what a tree must give: the term of any token after any prefix
    cached_tree.py    quickly, for a known family
    plain_tree.py     slowly, for any causal model
    first_tokens.py   where records may start, which the last blocks hardly show
    growth.py         extending prefixes by the tokens whose terms the residual holds
    selection.py      from weighted edges to records
    repair.py         their first tokens, by exact gradients
    fragments.py      what was confirmed, in case the records are never finished
"""
