"""Reading the secret fields of records whose other wording the attacker knows.

Much private text is a form: "The door opens with 35249." Knowing the form gives most prefixes for
free, and leaves few tokens to choose from. So the pursuit's terms give some fields even where its
open search fails, as after many steps of AdamW with dropout, or with a loss on responses only. The
method is fedsim's own: a constrained beam search, inside greedy sparse recovery.

- `forms` says which tokens may come next.
- `beam` fills in each form once, with the tokens whose terms the residual holds.
- `search` subtracts those records, and looks for more.
"""
