"""The pursuit: sparse recovery from many narrow layers, whose terms come from autograd.

LoRA's update has a rank that one record fills. But rank 32 on a small model still gives 700,000
numbers for a few hundred terms, so a beam search can find those one by one.

The nearest prior work picks among whole sentences, made of tokens that it has narrowed down:
Li and Li, "SOMP: Scalable Gradient Inversion for Large Language Models via Subspace-Guided
Orthogonal Matching Pursuit", 2026, https://arxiv.org/abs/2603.16761. This search needs no such
tokens, as it scores each by its own term. `attacks/reference_pursuit.py` is the idea in one file.

    attack.py         the options, and the answer
    target.py         which layers to read, and their gradient
    sketch.py         makes any other trained layer look like LoRA's
    problem.py        what stays the same, and whole records' exact gradients
    whitening.py      coordinates in which terms interfere least

    dictionary.py     what a tree must give: the term of any token after any prefix
    cached_tree.py    quickly, for a known family
    plain_tree.py     slowly, for any causal model

    first_tokens.py   which tokens start a record, which the last blocks hardly show
    starts.py         and which follow them
    beam.py           the grower: a beam search from each start
    reading.py        a guess in that search, and the evidence for its tokens

    state.py          what a pass hands on
    exact.py          a pass where records can reproduce the update
    selection.py      its choice among readings
    repair.py         joining two, and better first tokens
    rough.py          a pass where they cannot: after steps of Adam, or with prompts unknown
    fragments.py      what was confirmed, in case the records are never finished
"""
